//! The ResourceSlices of a driver that comes and goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::plane::{Plane, is_connected};
use crate::support::dra::POOL;
use crate::support::*;

pub const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
const GRACE: Duration = Duration::from_secs(2);

/// Its devices are `g0` and so on, and each has 8 GiB more than the one before.
pub fn slice(name: &str, node: &str, driver: &str, count: usize) -> Value {
    let devices = (0..count).map(|index| {
        json!({
            "name": format!("g{index}"),
            "attributes": { "index": { "int": index } },
            "capacity": { "memory": { "value": format!("{}Gi", 8 * (index + 1)) } },
        })
    });
    let pool =
        json!({ "name": if node == "n1" { POOL } else { node }, "generation": 1, "resourceSliceCount": 1 });
    let spec =
        json!({ "driver": driver, "nodeName": node, "pool": pool, "devices": Vec::from_iter(devices) });
    json!({ "metadata": { "name": name }, "spec": spec })
}

/// A driver that no plugin serves is wiped once the grace period has passed for all that came before it.
#[track_caller]
fn outlast_grace(plane: &Plane) {
    plane.admin().create(SLICES, &slice("orphan", "n1", "gone.example.com", 1));
    plane.shows(&format!("{SLICES}/orphan"), Value::is_null);
}

#[test]
fn slices_are_deleted_only_once_their_driver_has_stayed_away() {
    let mut plane = Plane::start();
    let (mut host, admin) = (plane.host("n1", &["--dra-grace-period=2s", ANY_PORT]), plane.admin());
    let plug = |host: &Host, socket| host.plug_dra(socket, NEWEST, Arc::new(|_, _| Vec::new()));
    let old = plug(&host, "old");
    old.report(&["g0"], 600);
    eventually(|| host.text(&["status"]), |it| it.contains("has devices, and no resourceslice on this node"));
    admin.create(SLICES, &slice("ours", "n1", DRA, 2));
    admin.create(SLICES, &slice("theirs", "n2", DRA, 2));
    let deletions = |plane: &Plane| {
        plane.requests().iter().filter(|it| it.starts_with("delete") && !it.ends_with("orphan")).count()
    };
    outlast_grace(&plane);

    let new = plug(&host, "new");
    drop(old);
    outlast_grace(&plane);
    host.start();
    outlast_grace(&plane);
    drop(new);
    eventually(|| host.get("devices"), |it| it[0]["active"] == false && it[0]["expires"].is_string());
    let returned = plug(&host, "returned");
    outlast_grace(&plane);

    // The wipe falls due, and fails, before the driver returns.
    plane.kill_server();
    drop(returned);
    let address = host.metrics_address();
    until(|| {
        fetch(address, "/metrics").1.contains(r#"nodeplug_api_requests_total{code="none",method="DELETE"}"#)
    });
    let late = plug(&host, "late");
    plane.start_server();
    is_connected(&host, true);
    outlast_grace(&plane);
    assert_eq!(deletions(&plane), 0);

    let left = Instant::now();
    drop(late);
    plane.shows(&format!("{SLICES}/ours"), Value::is_null);
    assert!(left.elapsed() >= GRACE && admin.get(&format!("{SLICES}/theirs")).is_object());
    eventually(
        || host.events("ResourceRemoved"),
        |events| events.iter().any(|event| event["resource"] == DRA),
    );
    assert!(host.get("devices").is_empty());
}
