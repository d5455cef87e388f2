//! The client against a scripted API server, for the answers that a real one gives only under strain.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, unbounded};
use serde_json::{Value, json};

use crate::support::*;

/// The requests for PersistentVolumes. All others are left without an answer.
struct Script(Receiver<(String, TcpStream)>);

impl Script {
    fn start(host: &mut Host) -> Self {
        let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), unbounded());
        let cluster = json!({ "server": format!("http://{}", listener.local_addr().unwrap()) });
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for stream in listener.incoming().map(Result::unwrap) {
                let head =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                match Vec::from_iter(head)
                    .first()
                    .and_then(|line| line.strip_prefix("GET /api/v1/persistentvolumes?"))
                {
                    Some(query) => drop(sender.send((query.to_owned(), stream))),
                    None => unanswered.push(stream),
                }
            }
        });
        host.start_with(&[
            &write_kubeconfig(&host.scratch("config"), cluster, json!({})),
            "--api-timeout=1m",
        ]);
        Self(requests)
    }

    /// Checks the next request's query, and begins the answer. It ends when the stream is dropped.
    #[track_caller]
    fn answer(&self, query: &str, head: &str, lines: &[Value]) -> TcpStream {
        let (asked, mut stream) = self.0.recv_timeout(PATIENCE).unwrap();
        assert_mentions(asked, &[query]);
        write!(stream, "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").unwrap();
        lines.iter().for_each(|line| writeln!(stream, "{line}").unwrap());
        stream
    }
}

fn volume(name: &str, version: &str) -> Value {
    json!({ "metadata": { "name": name, "resourceVersion": version }, "status": { "phase": "Bound" } })
}

fn page(version: &str, rest: &str, items: &[Value]) -> [Value; 1] {
    [json!({ "metadata": { "resourceVersion": version, "continue": rest }, "items": items })]
}

fn event(kind: &str, object: Value) -> Value {
    json!({ "type": kind, "object": object })
}

#[test]
fn lists_are_paged_and_watches_resume_through_every_setback() {
    const OK: &str = "200 OK";
    let mut host = Host::stopped(&[]);
    let script = Script::start(&mut host);
    let lists = |phases: &str| drop(eventually(|| host.phases("pv"), |seen| seen == phases));

    script.answer("limit=250 ", "500 Oops", &[json!({ "message": "etcd is slow" })]);
    let told = Instant::now();
    script.answer("limit=250 ", "429 Busy\r\nRetry-After: 2", &[]);
    host.cli(&["get", "pv"]).fails(1, &["not known", "etcd is slow"]);
    script.answer("limit=250 ", OK, &page("1", "stale", &[volume("gone", "1")]));
    assert!(told.elapsed() >= Duration::from_secs(2));
    script.answer("continue=stale", "410 Gone", &[]);
    script.answer("limit=250 ", OK, &page("5", "a/b", &[volume("a", "2"), json!({ "spec": 7 })]));
    // The same page is asked for again. After a failure, the list would begin anew.
    script.answer("continue=a%2Fb", "503 Stopping\r\nRetry-After: 1", &[]);
    script.answer("continue=a%2Fb", OK, &page("5", "", &[volume("b", "3")]));

    let news = [
        event("ADDED", volume("c", "6")),
        event("DELETED", volume("a", "7")),
        event("BOOKMARK", volume("", "9")),
    ];
    let mut stream = script.answer("resourceVersion=5&", OK, &news);
    lists("b=Bound c=Bound");
    write!(stream, r#"{{"type": "ADDED", "object": {{"cut"#).unwrap();
    drop(stream);
    script.answer("resourceVersion=9&", "503 Away", &[]);
    script.answer("resourceVersion=9&", OK, &[event("ERROR", json!({ "code": 410 }))]);
    script.answer("limit=250 ", OK, &page("20", "", &[volume("d", "19")]));
    let _open = script.answer("resourceVersion=20&", OK, &[]);
    lists("d=Bound");
    eventually(|| host.json(&["status"])["cluster"]["problems"].take(), |problems| *problems == json!([]));
}

#[test]
fn a_watch_that_is_cut_at_any_byte_resumes_after_its_last_whole_event() {
    let mut host = Host::stopped(&[]);
    let (script, mut random, mut version) = (Script::start(&mut host), fastrand::Rng::with_seed(1), 10);
    script.answer("limit=250 ", "200 OK", &page("10", "", &[]));
    for _ in 0..20 {
        let line = |version: usize| {
            format!("{}\n", event("ADDED", volume(&format!("v{version}"), &version.to_string())))
        };
        let lines = String::from_iter((version + 1..version + 4).map(line));
        let sent = &lines[..random.usize(..=lines.len())];
        script
            .answer(&format!("resourceVersion={version}&"), "200 OK", &[])
            .write_all(sent.as_bytes())
            .unwrap();
        version += sent.matches('\n').count();
    }
    let _open = script.answer(&format!("resourceVersion={version}&"), "200 OK", &[]);
    eventually(|| host.get("pv").len(), |volumes| *volumes == version - 10);
}
