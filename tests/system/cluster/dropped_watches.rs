//! What a hook hears when its watch breaks off, or it falls behind.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::plane::{Plane, TOKEN};
use super::watching::{LABELLED, hears, map, maps, set};
use crate::support::*;

/// A way to the API server that can be cut. It has no connections while it is.
struct Line(Arc<Mutex<Option<Vec<TcpStream>>>>);

impl Line {
    /// Returns the flag of a daemon that uses it.
    fn to(plane: &Plane) -> (Self, String) {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), plane.server_address());
        let cluster = json!({ "server": format!("https://{}", listener.local_addr().unwrap()), "certificate-authority": "ca.crt" });
        let open = Arc::new(Mutex::new(Some(Vec::new())));
        let line = Self(open.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (Some(open), Ok(far)) = (&mut *open.lock().unwrap(), TcpStream::connect(&server)) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
                }
                open.push(near);
            }
        });
        (line, write_kubeconfig(&plane.file("by-line"), cluster, json!({ "token": TOKEN })))
    }

    fn cut(&self) {
        self.0.lock().unwrap().take().iter().flatten().for_each(|it| drop(it.shutdown(Shutdown::Both)));
    }

    fn mend(&self) {
        *self.0.lock().unwrap() = Some(Vec::new());
    }
}

#[test]
fn a_watch_survives_a_restart_of_the_server_and_loses_no_change() {
    let mut plane = Plane::start();
    let (host, admin) = (plane.host_for_hooks(&[]), plane.admin());
    ["gone", "changed", "replaced", "same"]
        .iter()
        .for_each(|name| admin.create(&maps("default"), &map(name, "1")));
    host.add_hook("hook", &format!("kubernetes: [{{{LABELLED}}}]"), "");
    let listed = "[changed gone replaced same]";
    hears(&host, "hook", listed);
    plane.kill_server();
    host.hook_is("hook", "Waiting", "cannot reach the API server");

    // So that the changes are made before it is back, and the server has forgotten them by then.
    host.daemon().freeze();
    plane.start_server();
    ["/gone", "/replaced"].iter().for_each(|name| admin.delete(&(maps("default") + name)));
    ["new", "replaced"].iter().for_each(|name| admin.create(&maps("default"), &map(name, "1")));
    admin.patch(&(maps("default") + "/changed"), set("2"));
    plane.kill_server();
    plane.start_server();
    host.daemon().signal(Signal::CONT);
    let missed =
        format!("{listed}, Deleted gone, Modified changed, Added new, Deleted replaced, Added replaced");
    hears(&host, "hook", &missed);

    host.add_hook("hook", &format!("kubernetes: [{{{LABELLED}}}]\nschedule: [{{crontab: '@yearly'}}]"), "");
    host.hook("hook", |hook| hook["bindings"][1].is_object() && hook["state"] == "Ready");
    admin.patch(&(maps("default") + "/same"), set("2"));
    hears(&host, "hook", &format!("{missed}, Modified same"));
}

#[test]
fn a_watch_resumes_where_it_was_cut_and_one_that_falls_behind_lists_anew() {
    let plane = Plane::start();
    let ((line, kubeconfig), admin) = (Line::to(&plane), plane.admin());
    let host = plane.host_for_hooks(&[&kubeconfig]);
    host.add_hook(
        "hook",
        &format!("kubernetes: [{{{LABELLED}, jqFilter: '.data.key[:2]', keepFullObjectsInMemory: false}}]"),
        "",
    );
    hears(&host, "hook", "[]");
    line.cut();
    host.hook_is("hook", "Waiting", "cannot reach the API server");
    let object = maps("default") + "/a";
    admin.create(&maps("default"), &map("a", "1"));
    admin.patch(&object, set("2"));
    admin.delete(&object);
    line.mend();
    hears(&host, "hook", "[], Added 1, Modified 2, Deleted 2");

    let threads = fs::read_dir(format!("/proc/{}/task", host.daemon().pid())).unwrap().flatten();
    let children =
        String::from_iter(threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()));
    let is_filter = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with("jq\0"))
    };
    let filter =
        Pid::from_raw(children.split_whitespace().find(is_filter).unwrap().parse().unwrap()).unwrap();
    host.add_hook("quick", &format!("kubernetes: [{{{LABELLED}, keepFullObjectsInMemory: false}}]"), "");
    hears(&host, "quick", "[]");
    kill_process(filter, Signal::STOP).unwrap();
    // The stopped filter has 5 s. They begin only once these slow writes have all been made.
    host.daemon().freeze();
    admin.create(&maps("default"), &map("a", "50"));
    (51..100).for_each(|number| admin.patch(&object, set(&number.to_string().repeat(450_000))));
    host.daemon().signal(Signal::CONT);
    let heard_by_quick = || host.runs("quick", 1).concat().len();
    eventually(heard_by_quick, |count| *count == 51);
    kill_process(filter, Signal::CONT).unwrap();
    let heard =
        eventually(|| host.runs("hook", 1).concat(), |all| all[all.len() - 1]["filterResult"] == "99");
    assert_eq!(heard[heard.len() - 2]["filterResult"], "87", "37 of these fit in 32 MiB");
}
