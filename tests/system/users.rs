//! Who may use the control socket, and whose grants and claims.

use std::fs;
use std::os::unix::process::CommandExt;

use crate::machine::{DATA, FAST, NOBODY, host_path, open_host};
use crate::support::*;

#[test]
fn the_group_acquires_and_only_the_owner_or_root_releases() {
    let host = open_host();
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a", "b"]));
    let as_user = |uid, gid, arguments: &[&str]| Run::of(host.command(arguments).uid(uid).gid(gid));
    let (owner, member) = (NOBODY, 60_001);
    as_user(member, member, &["status"]).fails(1, &["Permission denied", "--control-group"]);

    as_user(owner, NOBODY, &["acquire", "job", &gpus(1)]).succeeds();
    let grant = host.grant_is("job", "Ready");
    assert!(grant["uid"] == NOBODY && grant["user"] == "nobody", "{grant}");
    as_user(member, NOBODY, &["acquire", "job", &gpus(1)]).fails(1, &["the name job is taken: nobody holds"]);
    as_user(member, NOBODY, &["release", "job", "--force"]).fails(1, &["belongs to nobody"]);
    host.cli(&["acquire", "job", &gpus(1)]).fails(1, &["the name job is taken"]);
    as_user(owner, NOBODY, &["release", "job"]).succeeds();

    as_user(member, NOBODY, &["acquire", "job", &gpus(2)]).succeeds();
    host.text(&["release", "job"]);
    host.holds_nothing();
}

#[test]
fn a_member_defines_only_claims_and_reaches_only_their_own() {
    let host = open_host();
    let _driver = host.plug_driver(Traits { mounts: true, ..Traits::default() });
    let (owner, member) = (NOBODY, 60_001);
    let as_user = |uid, arguments: &[&str]| Run::of(host.command(arguments).uid(uid).gid(NOBODY));
    let apply = |uid, manifest: &str| {
        fs::write(host.scratch("manifest"), manifest).unwrap();
        as_user(uid, &["apply", "-f", host.scratch("manifest").to_str().unwrap()])
    };
    let data = claim("data", "1Gi", FAST);
    let owned_by = |uid| {
        data.replace("metadata: {", &format!("metadata: {{annotations: {{nodeplug.local/owner: '{uid}'}}, "))
    };
    for other in [class("fast", ""), host.volume("root", "1Gi", "hostPath: {path: /}"), secret("key", "a")] {
        apply(owner, &(data.clone() + &other)).fails(1, &["document 2", "only root and the daemon's user"]);
    }
    apply(owner, &owned_by(member)).fails(1, &["belongs to user 60001"]);
    host.apply(&class("fast", "")).succeeds();
    apply(owner, &data).succeeds();
    as_user(owner, &["delete", "sc", "fast", "--force"]).fails(1, &["only root"]);
    for refused in [
        apply(member, &data),
        as_user(member, &["acquire", "db", DATA]),
        as_user(member, &["delete", "pvc", "data"]),
    ] {
        refused.fails(1, &["the pvc data belongs to user 65534"]);
    }

    as_user(owner, &["acquire", "db", DATA]).succeeds();
    let path = host_path(&host.grant_is("db", "Ready"));
    let may_list =
        |uid| Run::of(command("ls", &[path.to_str().unwrap()]).uid(uid).gid(NOBODY)).code == Some(0);
    assert_eq!([may_list(owner), may_list(member)], [true, false]);
    as_user(owner, &["release", "db", "--abandon"]).fails(1, &["only root"]);
    as_user(owner, &["release", "db"]).succeeds();

    host.apply(&data).fails(1, &["it belongs to user 65534", "nodeplug.local/owner"]);
    host.apply(&owned_by(member)).succeeds();
    as_user(member, &["delete", "pvc", "data"]).succeeds();
}
