//! A real control plane that the guest can reach, and of which the reader is the administrator.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

use nix::sched::{CloneFlags, setns};

use crate::cluster::plane::{PROGRAMS, Plane};
use crate::guest::Guest;
use crate::support::*;

/// The shipped roles are not applied, since that is a step of the guide. The cluster runs until the result is dropped.
pub fn start_for(guest: &Guest) -> (Process, Plane) {
    let network = network_of(guest);
    // The processes that a thread starts are in that thread's network namespace.
    let start = || {
        setns(network, CloneFlags::CLONE_NEWNET).unwrap();
        let plane = Plane::without_controllers("");
        (start_controllers(&plane), plane)
    };
    let (controllers, plane) = thread::scope(|scope| scope.spawn(start).join().unwrap());

    let kubeconfig = Run::of(&mut plane.kubectl("config view --flatten")).succeeds();
    guest.write("/home/alice/.kube/config", &kubeconfig);
    guest.copy(&Path::new(PROGRAMS).join("kubectl"), "/usr/local/bin/kubectl");
    guest.copy("/usr/bin/openssl".as_ref(), "/usr/local/bin/openssl");
    guest.write("/usr/lib/ssl/openssl.cnf", "");
    (controllers, plane)
}

fn start_controllers(plane: &Plane) -> Process {
    let flags = [
        "--kubeconfig=admin",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=certificatesigningrequest-signing-controller,persistentvolume-binder-controller",
        "--cluster-signing-cert-file=ca.crt",
        "--cluster-signing-key-file=ca.key",
        "--flex-volume-plugin-dir=flex",
    ];
    let mut manager = command(Path::new(PROGRAMS).join("kube-controller-manager"), &flags);
    Process::spawn(manager.env_clear().current_dir(plane.file("")), &plane.file(""))
}

/// Opens the guest's network namespace, by way of one of its processes.
fn network_of(guest: &Guest) -> File {
    let name = PathBuf::from(guest.run("readlink /proc/1/ns/net"));
    let mut links = fs::read_dir("/proc").unwrap().flatten().map(|process| process.path().join("ns/net"));
    File::open(links.find(|link| fs::read_link(link).is_ok_and(|target| target == name)).unwrap()).unwrap()
}
