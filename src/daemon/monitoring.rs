//! Serves `/metrics`, `/metrics/hooks`, `/healthz` and `/readyz` at `--metrics-address`.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::control::Control;
use crate::base::http::{Response, Server};
use crate::base::threads::{spawn_named, tell};
use crate::telemetry::events::Event;

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Metrics,
    HookMetrics,
    Health,
    Readiness,
}

/// The metrics address, which is bound before the daemon disturbs any plugin.
pub struct Port {
    address: SocketAddr,
    /// It is unset while no interface has the address, as early in a boot. That must not keep the daemon from
    /// serving devices.
    listener: Option<TcpListener>,
}

impl Port {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        match TcpListener::bind(address) {
            Ok(listener) => Ok(Self { address, listener: Some(listener) }),
            Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {
                Ok(Self { address, listener: None })
            }
            Err(cause) => bail!("cannot listen on {address}: {cause}; choose another --metrics-address"),
        }
    }
}

pub struct Monitoring {
    control: Arc<Control>,
    address: Option<SocketAddr>,
    server: Option<Server>,
    /// Why there is an address and no server.
    pub problem: Option<String>,
}

impl Monitoring {
    pub fn start(control: &Arc<Control>, port: Option<Port>) -> Result<Self> {
        let mut monitoring = Self { control: control.clone(), address: None, server: None, problem: None };
        if let Some(port) = port {
            monitoring.serve(port)?;
        }
        Ok(monitoring)
    }

    /// Moves the server to another address. If that fails, it stays at the old address.
    pub fn move_to(&mut self, address: Option<SocketAddr>) -> Result<()> {
        let old = self.address;
        if address == old {
            return Ok(());
        }
        // The old server is stopped first, since the two addresses may overlap.
        self.address = None;
        self.server = None;
        self.problem = None;
        let moved = address.map_or(Ok(()), |address| {
            let port = Port::bind(address)?;
            ensure!(
                port.listener.is_some(),
                "this machine has no address {}; check --metrics-address",
                address.ip()
            );
            self.serve(port)
        });
        if moved.is_err() {
            self.address = old;
            self.repair();
        }
        moved
    }

    pub fn repair(&mut self) {
        if let (Some(address), None) = (self.address, &self.server)
            && let Err(error) = Port::bind(address).and_then(|port| self.serve(port))
        {
            self.note(format!("{error:#}"));
        }
    }

    fn serve(&mut self, Port { address, listener }: Port) -> Result<()> {
        self.address = Some(address);
        let Some(listener) = listener else {
            self.note(format!(
                "metrics are not served until this machine has the address {}; check --metrics-address",
                address.ip()
            ));
            return Ok(());
        };
        let server = start_server(listener, self.control.clone()).context("cannot start serving metrics")?;
        log::info!("serving metrics at http://{}/metrics", server.address().unwrap_or(address));
        self.server = Some(server);
        self.problem = None;
        Ok(())
    }

    fn note(&mut self, problem: String) {
        if self.problem.as_ref() != Some(&problem) {
            self.control.journal.events().emit(Event::DaemonDegraded { error: problem.clone() });
            self.problem = Some(problem);
        }
    }
}

fn start_server(listener: TcpListener, control: Arc<Control>) -> io::Result<Server> {
    let (writer, requests) = unbounded();
    spawn_named("pages", move || write_pages(&control, &requests))?;
    Server::of_pages(listener, move |path| {
        let page = match path {
            "/metrics" => Page::Metrics,
            "/metrics/hooks" => Page::HookMetrics,
            "/healthz" => Page::Health,
            "/readyz" => Page::Readiness,
            _ => {
                return Response::text(
                    Response::NOT_FOUND,
                    "try /metrics, /metrics/hooks, /healthz or /readyz",
                );
            }
        };
        let (reply, written) = bounded(1);
        tell(&writer, (page, reply));
        written.recv().unwrap_or_else(|_| Response::text(Response::UNAVAILABLE, "the daemon is stopping"))
    })
}

/// Writes the pages that are asked for. Requests that wait together share one page, so that many clients cost the
/// owners no more than one client does.
fn write_pages(control: &Control, requests: &Receiver<(Page, Sender<Response>)>) {
    for first in requests {
        let waiting: Vec<_> = [first].into_iter().chain(requests.try_iter().take(requests.len())).collect();
        for page in [Page::Health, Page::Readiness, Page::Metrics, Page::HookMetrics] {
            let mut written = None;
            for (_, reply) in waiting.iter().filter(|(wanted, _)| *wanted == page) {
                tell(reply, written.get_or_insert_with(|| write(control, page)).clone());
            }
        }
    }
}

fn write(control: &Control, page: Page) -> Response {
    let unavailable = |problem: String| Response::text(Response::UNAVAILABLE, &problem);
    let ok = || Response::text(Response::OK, "ok");
    let metrics = |text: String| Response {
        status: Response::OK,
        content_type: "text/plain; version=0.0.4; charset=utf-8",
        body: text.into(),
    };
    match page {
        Page::Metrics => control.metrics().map_or_else(|error| unavailable(error.to_string()), metrics),
        Page::HookMetrics => {
            control.hook_metrics().map_or_else(|error| unavailable(error.to_string()), metrics)
        }
        Page::Health => control.health_problem().map_or_else(ok, unavailable),
        Page::Readiness => control.readiness_problem().map_or_else(ok, unavailable),
    }
}
