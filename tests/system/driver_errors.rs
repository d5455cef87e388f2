//! Drivers that fail as real ones do, and what the CSI specification has their host do about it.

use std::time::Duration;

use nodeplug::rpc::Code;

use crate::machine::{DATA, acquire, is_clean, mounting_host};
use crate::support::*;

/// Without the repetitions of a call.
fn steps(driver: &Driver) -> String {
    let calls = driver.calls();
    let mut steps: Vec<_> = calls.split(' ').collect();
    steps.dedup();
    steps.join(" ")
}

#[test]
fn a_disk_that_appears_a_second_after_its_attach_is_mounted_without_wait() {
    let (host, driver) =
        mounting_host(&[], Traits { disk_delay: Duration::from_secs(1), ..Traits::default() });
    driver.calls();
    acquire(&host, "db", &[DATA]);
    assert_eq!(steps(&driver), "ControllerPublish NodeStage NodePublish");
}

#[test]
fn only_the_step_that_fails_is_repeated_while_the_request_waits() {
    let all = ["ControllerPublish", "NodeStage", "NodePublish"];
    let (host, driver) = mounting_host(&[], Traits::default());
    for (position, call) in
        ["ControllerPublishVolume", "NodeStageVolume", "NodePublishVolume"].into_iter().enumerate()
    {
        for code in [Code::NOT_FOUND, Code::INTERNAL, Code::FAILED_PRECONDITION, Code::UNAVAILABLE] {
            driver.calls();
            driver.upset(call, Moment::Before, Fault::FailTimes(2, code));
            acquire(&host, "db", &[DATA, "--wait"]);
            let calls = [&all[..position], &[all[position]; 2], &all[position..]].concat();
            assert_eq!(driver.calls(), calls.join(" "), "{call} {code}");
            driver.mend();
            host.text(&["release", "db"]);
        }
    }
}

#[test]
fn a_request_that_repeats_a_step_says_why_and_is_undone_when_it_gives_up() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let _plugin = host.plug("gpu", Fake::device(GPU, &["a"]));
    driver.upset("NodeStageVolume", Moment::Before, Fault::Fail(Code::UNAVAILABLE));
    driver.calls();
    host.cli(&["acquire", "db", DATA, "--wait=1s"]).fails(1, &["NodeStageVolume failed"]);
    assert_eq!(steps(&driver), "ControllerPublish NodeStage NodeUnstage ControllerUnpublish");

    let client = host.spawn(&["acquire", "db", DATA, &gpus(1), "--wait"]);
    host.grant("db", |it| {
        it["state"] == "Preparing" && it["reason"].to_string().contains("NodeStageVolume failed")
    });
    host.cli(&["acquire", "other", &gpus(1)]).fails(1, &["db"]);
    drop(client);
    is_clean(&host, &driver);
}

#[test]
fn a_step_that_needs_another_request_ends_the_wait() {
    let (host, driver) = mounting_host(&[], Traits::default());
    for code in [Code::INVALID_ARGUMENT, Code::UNIMPLEMENTED, Code::PERMISSION_DENIED] {
        driver.calls();
        driver.upset("NodeStageVolume", Moment::Before, Fault::Fail(code));
        host.cli(&["acquire", "db", DATA, "--wait"]).fails(1, &["NodeStageVolume failed"]);
        assert_eq!(driver.calls(), "ControllerPublish NodeStage NodeUnstage ControllerUnpublish");
    }
}

#[test]
fn a_node_that_the_driver_cannot_find_is_not_taken_for_detached() {
    let (host, driver) = mounting_host(&[], Traits::default());
    let not_found = |call| driver.upset(call, Moment::Before, Fault::Fail(Code::NOT_FOUND));
    acquire(&host, "db", &[DATA]);
    not_found("ControllerUnpublishVolume");
    host.cli(&["release", "db"]).fails(1, &["ControllerUnpublishVolume failed", "--abandon"]);
    driver.await_faults(3);
    host.grant_is("db", "Releasing");
    driver.mend();
    is_clean(&host, &driver);

    // What was never attached needs no detaching.
    ["ControllerPublishVolume", "ControllerUnpublishVolume"].into_iter().for_each(not_found);
    host.cli(&["acquire", "db", DATA]).fails(1, &["ControllerPublishVolume failed"]);
    is_clean(&host, &driver);

    driver.mend();
    acquire(&host, "db", &[DATA]);
    not_found("ControllerUnpublishVolume");
    host.text(&["release", "db", "--abandon"]);
    host.holds_nothing();
}
