//! `nodeplug check` on a plugin that hard-codes kubelet's path.

use std::fs;
use std::os::unix::process::CommandExt;

use crate::machine::{NOBODY, open_host};
use crate::support::*;

#[test]
fn any_user_gets_a_private_root_at_kubelets_path_and_the_rest_of_var_lib() {
    let host = open_host();
    let (program, mounts) =
        (host.program.to_str().unwrap(), || fs::read_to_string("/proc/self/mountinfo").unwrap());
    let script = r#"test -e /var/lib/dpkg/status && exec "$0" share a.com/demo /dev/null"#;
    let was_there = fs::exists("/var/lib/kubelet").unwrap();
    for user in [0, NOBODY] {
        let mut check =
            command(program, &["check", "--strict", "--settle=0s", "--", "sh", "-c", script, program]);
        let report = Run::of(check.uid(user).gid(user).current_dir("/")).succeeds();
        assert_mentions(report, &["/var/lib/kubelet/device-plugins/share-demo-", " 0 failed"]);
        assert_eq!(fs::exists("/var/lib/kubelet").unwrap(), was_there);
        assert!(!mounts().contains(" /var/lib/kubelet "));
    }
}

#[test]
fn where_no_namespace_is_allowed_the_error_names_the_way_out() {
    // A user with no mapping can make neither kind.
    let confined = |plugin: &[&str]| {
        Run::of(
            command("unshare", &["--user", PROGRAM, "check", "--settle=0s", "--", PROGRAM, "share"])
                .args(plugin),
        )
    };
    confined(&["a.com/demo", "/dev/null"]).fails(1, &["mount namespace", "pass {root}"]);
    confined(&["a.com/demo", "/dev/null", "--root-dir={root}"]).succeeds();
}
