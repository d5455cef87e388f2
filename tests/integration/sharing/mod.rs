//! A machine that a team shares. The system tests have what needs several users, or systemd.

mod care;
mod history;
mod limits;
mod queue;
mod top;

use serde_json::Value;

use crate::support::*;

/// Returns once the request waits.
fn enqueue(host: &Host, name: &str, flags: &[&str]) -> Process {
    let client = host.spawn(&[&["acquire", name, "--wait"], flags].concat());
    host.grant_is(name, "Waiting");
    client
}

fn names(items: &[Value]) -> String {
    Vec::from_iter(items.iter().map(|item| item["name"].as_str().unwrap())).join(" ")
}

fn history(host: &Host, flags: &[&str]) -> Vec<Value> {
    items(&host.json(&[&["history"], flags].concat())["items"]).to_vec()
}
