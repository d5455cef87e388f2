//! Who may use the control socket, and whose grants.

use std::os::unix::process::CommandExt;

use crate::machine::{NOBODY, open_host};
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
