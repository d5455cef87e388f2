//! Reaches into a pod's network, and leads the API there.
//!
//! The API listens only on the machine's loopback address, which a pod with a network of its own cannot reach. So the
//! same address is opened inside the pod, and each connection to it is copied to the machine's. No port is opened to
//! any other host or container.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow};
use nix::ifaddrs::getifaddrs;
use nix::sched::{CloneFlags, setns};
use serde::{Deserialize, Serialize};

use crate::base::threads::{Quota, spawn_named};

pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A client opens one for each of its watches.
const MAX_CONNECTIONS: usize = 128;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub struct Network {
    /// A process in the pod's network namespace. It is unset for a pod on the machine's own network.
    pub holder: Option<i32>,
    pub address: IpAddr,
}

impl Network {
    /// Runs `work` on a thread that is in the pod's network. The sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(pid) = self.holder else { return work() };
        let namespace = File::open(format!("/proc/{pid}/ns/net")).context("the pod has ended")?;
        let inside = || {
            setns(&namespace, CloneFlags::CLONE_NEWNET)
                .context("cannot enter the pod's network")
                .and_then(|()| work())
        };
        thread::scope(|scope| {
            let thread =
                thread::Builder::new().spawn_scoped(scope, inside).context("cannot start a thread")?;
            thread.join().map_err(|_| anyhow!("a thread has panicked"))?
        })
    }

    /// Makes `address` in the pod lead to the same address on the machine, for as long as this process runs.
    pub fn relay(&self, address: SocketAddr) -> Result<()> {
        if self.holder.is_none() {
            return Ok(());
        }
        let listener = self.enter(|| Ok(TcpListener::bind(address)?))?;
        let connections = Quota::new(MAX_CONNECTIONS);
        spawn_named("relay", move || {
            for client in listener.incoming() {
                // The client sees its connection close, as if the daemon had closed it, and tries again.
                if client.and_then(|client| relay_one(client, address, &connections)).is_err() {
                    thread::sleep(PAUSE_AFTER_ERROR);
                }
            }
        })?;
        Ok(())
    }
}

fn relay_one(client: TcpStream, address: SocketAddr, connections: &Quota) -> io::Result<()> {
    let turn = connections.take(1).ok_or(io::ErrorKind::QuotaExceeded)?;
    let server = TcpStream::connect(address)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let both = Arc::new(([client, server], turn));
    for (from, to) in [(0, 1), (1, 0)] {
        let both = both.clone();
        spawn_named("relay", move || {
            let (streams, _) = &*both;
            let _ = io::copy(&mut &streams[from], &mut &streams[to]);
            // This ends the copy in the other direction too.
            let _ = streams[to].shutdown(Shutdown::Both);
        })?;
    }
    Ok(())
}

/// The address of the interface that has the default route, which is what kubelet takes for the node's.
pub fn host_address() -> IpAddr {
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let mut routes = routes.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let default =
        routes.find_map(|route| matches!(route[..], [_, "00000000", ..]).then(|| route[0].to_owned()));
    let interfaces =
        getifaddrs().into_iter().flatten().filter(|it| Some(&it.interface_name) == default.as_ref());
    interfaces
        .filter_map(|it| Some(IpAddr::V4(it.address?.as_sockaddr_in()?.ip())))
        .next()
        .unwrap_or(LOOPBACK)
}
