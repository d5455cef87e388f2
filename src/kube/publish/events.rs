//! Publishes the daemon's events as Events of its Node.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, unbounded};
use k8s_openapi::api::core::v1::Event;
use serde_json::{Value, json};

use crate::base::text::clipped;
use crate::base::threads::{spawn_named, tell};
use crate::kube::{ApiError, ApiPath, CONFLICT, Cluster, Membership};
use crate::telemetry::events::Record;

/// Keeps a busy machine from flooding the server.
const PAUSE: Duration = Duration::from_millis(50);

pub fn start_events(cluster: Cluster, records: Receiver<Arc<Record>>) -> io::Result<()> {
    let (listener, changes) = unbounded();
    cluster.follow_membership(move |membership| tell(&listener, matches!(membership, Membership::Joined(_))));
    spawn_named("cluster-events", move || {
        let path = ApiPath::of::<Event>().within("default");
        let mut is_member = false;
        let mut serial = 0;
        for record in records {
            // We choose the Event's name, so that a retry after an attempt that only seemed to fail does not publish
            // it twice. The serial number rises, because kubectl shows the events of one second in the order of their
            // names.
            serial = jiff::Timestamp::now().as_microsecond().max(serial + 1);
            let name = format!("{}.{serial:014x}", cluster.node_name);
            let event = describe(&record, &name, &cluster.node_name);
            for failures in 1.. {
                is_member = changes.try_iter().last().unwrap_or(is_member);
                if !is_member {
                    // This blocks until the daemon has joined.
                    is_member = changes.iter().any(|joined| joined);
                }
                match cluster.api.create::<Value>(&path, &event).err().filter(|error| !error.is(CONFLICT)) {
                    Some(error) if error.is_outage() => {
                        std::thread::sleep(cluster.config.retries.after(failures))
                    }
                    error => {
                        // The Event's name is taken out of the error. Otherwise each refusal would count as a new
                        // trouble and cause another event, which would be refused in turn.
                        let error =
                            error.map(|it| ApiError { message: it.message.replace(&name, "NAME"), ..it });
                        cluster.report("cannot publish events".to_owned(), error);
                        break;
                    }
                }
            }
            std::thread::sleep(PAUSE);
        }
    })
}

fn describe(record: &Record, name: &str, node: &str) -> Value {
    json!({
        "metadata": { "name": name },
        // kubelet gives the name as the UID, and `kubectl describe node` looks for that.
        "involvedObject": { "apiVersion": "v1", "kind": "Node", "name": node, "uid": node },
        "type": if record.event.level() <= log::Level::Warn { "Warning" } else { "Normal" },
        "reason": <&str>::from(&record.event),
        "message": clipped(&record.message),
        "source": { "component": "nodeplug", "host": node },
        "firstTimestamp": record.time,
        "lastTimestamp": record.time,
        "count": 1,
    })
}
