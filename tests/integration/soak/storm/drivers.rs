//! The plugins that the test's own process serves, and what befalls them.

use std::sync::Arc;

use nodeplug::rpc::Code;

use super::machine::entries;
use super::{dra, limits};
use crate::support::dra::DraPlugin;
use crate::support::*;

const CSI_CALLS: [&str; 10] = [
    "CreateVolume",
    "DeleteVolume",
    "CreateSnapshot",
    "DeleteSnapshot",
    "ControllerPublishVolume",
    "ControllerUnpublishVolume",
    "NodeStageVolume",
    "NodeUnstageVolume",
    "NodePublishVolume",
    "NodeUnpublishVolume",
];

pub struct Drivers {
    csi: Driver,
    csi_runs: bool,
    dra: DraPlugin,
    /// It is never disturbed, so that users can reach their limits.
    _limited: Fake,
}

impl Drivers {
    pub const NAMES: [&str; 3] = [DRIVER, DRA, limits::RESOURCE];

    pub fn start(host: &Host, traits: Traits) -> Self {
        let csi = host.plug_driver(Traits { unready_answers: 1, ..traits });
        host.apply(&(class("fast", "") + &dra::manifests())).succeeds();
        dra::publish_devices(host);
        let kubeconfig = host.kubeconfig();
        let lookup = move |_: &str, claim: &str| dra::devices_of_claim(&kubeconfig, claim);
        let dra = host.plug_dra("dra", NEWEST, Arc::new(lookup));
        let limited = Fake::device(limits::RESOURCE, &["0", "1", "2", "3", "4", "5", "6", "7"]);
        Self { csi, csi_runs: true, dra, _limited: host.plug("limited", limited) }
    }

    pub fn disturb(&mut self) {
        match fastrand::u8(..16) {
            0 => {
                self.csi.kill();
                self.csi_runs = false;
            }
            1..=5 => {
                let moment = fastrand::choice([Moment::Before, Moment::After]).unwrap();
                let fault = fastrand::choice([Fault::Fail(Code::UNAVAILABLE), Fault::Hang]).unwrap();
                self.csi.upset(fastrand::choice(CSI_CALLS).unwrap(), moment, fault);
            }
            6 => self.dra.fail("prepare", "*"),
            7 => self.dra.fail("unprepare", "*"),
            _ => self.mend(),
        }
        // Their records of calls would grow without end.
        self.csi.calls();
        self.dra.calls();
    }

    pub fn mend(&mut self) {
        self.csi.mend();
        self.dra.mend();
        if !self.csi_runs {
            self.csi.start();
            self.csi_runs = true;
        }
    }

    /// Waits until neither the daemon nor a driver has a claim, a volume or a snapshot.
    pub fn have_nothing_left(&self, host: &Host) {
        for kind in ["pvc", "pv", "volumesnapshots", "volumesnapshotcontents", "resourceclaims"] {
            eventually(|| host.get(kind), Vec::is_empty);
        }
        assert_eq!(entries(host.scratch("storage")), [""; 0], "the driver still has volumes or snapshots");
        assert_eq!(entries(host.scratch("vendor")), [""; 0], "a resource claim is still prepared");
    }
}
