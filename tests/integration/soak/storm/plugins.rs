//! The plugin processes of the soak test, and what befalls them.

use std::collections::BTreeSet;
use std::fs;

use nodeplug::rpc::{SocketFile, sockets_in};
use rustix::process::Signal;

use crate::support::*;

/// The first two serve one resource, with the same devices, and the last two one driver.
const PLACES: [&str; 8] = [
    "caller example.com/gpu",
    "watched example.com/gpu same-socket",
    "caller example.com/nic same-socket",
    "watched example.com/fpga",
    "share example.com/null /dev/null",
    "csi csi.example.com same-socket",
    "dra dra.example.com",
    "dra dra.example.com",
];

#[derive(Default)]
pub struct Plugins {
    running: [Option<Process>; PLACES.len()],
    leaving: Vec<Process>,
}

impl Plugins {
    pub fn disturb(&mut self, host: &Host) {
        let place = fastrand::usize(..PLACES.len());
        match (fastrand::u8(..10), &self.running[place]) {
            (0, _) => remove_dead_sockets(host),
            (1 | 2, Some(plugin)) => plugin.signal(Signal::STOP),
            (3..=6, Some(plugin)) => plugin.signal(Signal::CONT),
            (7, Some(_)) => self.running[place] = None,
            (8, Some(_)) => self.replace(place, None),
            _ => self.replace(place, Some(start(host, place))),
        }
        self.leaving.retain_mut(Process::is_running);
    }

    fn replace(&mut self, place: usize, successor: Option<Process>) {
        if let Some(plugin) = std::mem::replace(&mut self.running[place], successor) {
            [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| plugin.signal(signal));
            self.leaving.push(plugin);
        }
    }

    /// Has one plugin run in each place.
    pub fn mend(&mut self, host: &Host) {
        for (place, plugin) in self.running.iter_mut().enumerate() {
            plugin.get_or_insert_with(|| start(host, place)).signal(Signal::CONT);
        }
    }

    /// Waits until the daemon shows exactly these plugins, and those of this process, whose names are `ours`.
    pub fn await_registration(&mut self, host: &Host, ours: &[&str]) {
        self.leaving.drain(..).for_each(|mut plugin| _ = plugin.exit_code());
        let mut wanted =
            BTreeSet::from_iter(ours.iter().map(|name| format!("{name} Registered {}", std::process::id())));
        for (place, plugin) in PLACES.iter().zip(&self.running) {
            let name = place.split(' ').nth(1).unwrap();
            wanted.insert(format!("{name} Registered {}", plugin.as_ref().unwrap().pid()));
        }
        let shown = || {
            remove_dead_sockets(host);
            let plugins = host.get("plugins");
            let line = |it: &serde_json::Value| {
                format!("{} {} {}", it["name"], it["state"], it["pid"]).replace('"', "")
            };
            (plugins.iter().map(line).collect::<BTreeSet<_>>(), plugins)
        };
        eventually(shown, |(lines, plugins)| *lines == wanted && plugins.len() == wanted.len());
        for resource in ["gpu", "nic", "fpga"] {
            host.offers(&format!("example.com/{resource}"), &["a", "b", "c", "d"]);
        }
        host.offers("example.com/null", &["null"]);
    }
}

fn start(host: &Host, place: usize) -> Process {
    match &PLACES[place].split(' ').collect::<Vec<_>>()[..] {
        share @ ["share", ..] => host.spawn(share),
        words => {
            Process::spawn(command(specimen(), &[host.root.to_str().unwrap()]).args(words), &host.scratch(""))
        }
    }
}

/// As an operator would. A plugin that loses its socket to this, between its bind and its listen, makes another.
fn remove_dead_sockets(host: &Host) {
    let sockets = ["plugins_registry", "device-plugins", "plugins"]
        .map(|dir| sockets_in(&host.root.join(dir)).unwrap());
    for (socket, _) in sockets.concat().iter().filter(|(socket, _)| !socket.ends_with("kubelet.sock")) {
        if SocketFile::listener_at(socket).is_err_and(|error| error.nobody_listens()) {
            let _ = fs::remove_file(socket);
        }
    }
}
