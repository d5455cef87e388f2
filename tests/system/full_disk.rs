//! A full disk under the store or under the CDI specs.

use std::fs;
use std::process::Command;

use crate::support::*;

#[test]
fn a_full_disk_refuses_a_grant_and_reserves_nothing() {
    for (dir, cause) in [("state", "free some space"), ("cdi", "has space")] {
        let mut host = Host::stopped(&[]);
        fs::create_dir(host.scratch(dir)).unwrap();
        // The small disk is in the daemon's own mount namespace, and so ends with it.
        let mut serve = Command::new("unshare");
        serve.args(["--mount", "sh", "-c", r#"mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@""#]);
        serve.arg(host.scratch(dir)).arg(&host.program).args([&host.flagfile, "serve"]);
        host.daemon = Some(Process::spawn(&mut serve, &host.scratch("")));
        host.text(&["wait"]);
        let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
        host.acquire("first", 1);

        let filler =
            format!("/proc/{}/root{}", host.daemon().pid(), host.scratch(dir).join("filler").display());
        assert_eq!(fs::write(&filler, vec![0; 1 << 20]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
        host.cli(&["acquire", "second", &gpus(1)]).fails(1, &[host.scratch(dir).to_str().unwrap(), cause]);
        assert_eq!((host.get("grants").len(), &host.get("devices")[0]["free"]), (1, &1.into()));
        assert_eq!(host.acquire("first", 1), ["a"]);

        fs::remove_file(filler).unwrap();
        assert_eq!(host.acquire("second", 1), ["b"]);
    }
}
