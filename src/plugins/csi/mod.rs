//! The handler for CSI drivers.

mod capabilities;
mod driver;
mod owner;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::instances::{DialError, Protocol};
use crate::base::error::Invalid;
use crate::base::threads::Cancel;
use crate::rpc::Connection;
use crate::rpc::protos::csi::{NODE_GET_INFO, NodeGetInfoRequest, NodeGetInfoResponse};

pub use capabilities::Can;
pub use driver::{Driver, SecretValues, ServiceClient, no_driver};
pub use owner::{ControllerEndpoints, start};

/// Both limits are the CSI specification's.
const MAX_NODE_ID_BYTES: usize = 256;
const MAX_TOPOLOGY_BYTES: usize = 4096;

pub struct Csi;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    pub node_id: String,
    pub topology: BTreeMap<String, String>,
    pub max_volumes: Option<i32>,
}

impl Protocol for Csi {
    const TYPE: &'static str = "CSIPlugin";

    type Details = NodeInfo;

    fn choose_version(versions: &[String]) -> Result<String, Invalid> {
        let usable = versions.iter().filter_map(|text| Some((parse_version(text)?, text)));
        let highest = usable.filter(|(numbers, _)| numbers.first() == Some(&1)).max();
        highest.map(|(_, text)| text.clone()).ok_or_else(|| {
            Invalid(format!(
                "none of the versions {versions:?} is a CSI 1.x version such as \"1.0.0\"; upgrade the driver"
            ))
        })
    }

    fn greet(connection: &Connection, timeout: Duration, cancel: &Cancel) -> Result<NodeInfo, DialError> {
        let reply = connection.call(&NODE_GET_INFO, &NodeGetInfoRequest::new(), timeout, cancel)?;
        NodeInfo::try_from(reply).map_err(|Invalid(reason)| DialError::Unusable(reason))
    }
}

impl TryFrom<NodeGetInfoResponse> for NodeInfo {
    type Error = Invalid;

    fn try_from(reply: NodeGetInfoResponse) -> Result<Self, Invalid> {
        if reply.node_id.is_empty() || reply.node_id.len() > MAX_NODE_ID_BYTES {
            return Err(Invalid(format!(
                "NodeGetInfo gave a node ID of {} bytes; configure the driver with one of 1 to {MAX_NODE_ID_BYTES}",
                reply.node_id.len()
            )));
        }
        let segments = reply.accessible_topology.unwrap_or_default().segments;
        let size: usize = segments.iter().map(|(key, value)| key.len() + value.len()).sum();
        if size > MAX_TOPOLOGY_BYTES {
            return Err(Invalid(format!(
                "NodeGetInfo gave a topology of {size} bytes; configure the driver to stay within {MAX_TOPOLOGY_BYTES}"
            )));
        }
        let limit = reply.max_volumes_per_node;
        let max_volumes = (limit > 0).then(|| limit.try_into().unwrap_or(i32::MAX));
        Ok(Self { node_id: reply.node_id, topology: segments.into_iter().collect(), max_volumes })
    }
}

/// Reads a version as kubelet does: an optional `v`, two or more numbers, and any suffix.
fn parse_version(text: &str) -> Option<Vec<u64>> {
    let text = text.trim_start();
    let text = text.strip_prefix('v').unwrap_or(text);
    let numeric = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    let parts: Vec<_> = numeric.split('.').take_while(|part| !part.is_empty()).collect();
    let [major, _, ..] = parts[..] else { return None };
    if major.len() > 1 && major.starts_with('0') {
        return None;
    }
    parts.iter().map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::rpc::protos::csi::Topology;
    use regex::Regex;
    use std::sync::LazyLock;

    #[test]
    fn the_highest_version_with_major_one_wins() {
        let cases: &[(&[&str], Option<&str>)] = &[
            (&["1.0.0"], Some("1.0.0")),
            (&["v1.2-rc"], Some("v1.2-rc")),
            (&["1.2.x"], Some("1.2.x")),
            (&["0.3.0", "1.1.0", "2.0.0"], Some("1.1.0")),
            (&["1.10.0", "junk", "1.9.0"], Some("1.10.0")),
            (&[], None),
            (&["1", "1.", "1..0", "01.0", "v1beta1", "0.3.0", "2.0.0", "1.99999999999999999999"], None),
        ];
        for (versions, want) in cases {
            let versions: Vec<_> = versions.iter().map(ToString::to_string).collect();
            assert_eq!(Csi::choose_version(&versions).ok().as_deref(), *want, "{versions:?}");
        }
    }

    #[test]
    fn node_information_is_held_to_its_limits() {
        let max_volumes = |node_id: usize, topology: usize, max_volumes_per_node: i64| {
            let segments = [("k".to_owned(), "v".repeat(topology - 1))].into();
            let reply = NodeGetInfoResponse {
                node_id: "n".repeat(node_id),
                accessible_topology: Some(Topology { segments, ..Default::default() }).into(),
                max_volumes_per_node,
                ..Default::default()
            };
            NodeInfo::try_from(reply).map(|info| info.max_volumes).ok()
        };
        assert_eq!(max_volumes(256, 4096, 7), Some(Some(7)));
        assert_eq!(max_volumes(1, 1, i64::MAX), Some(Some(i32::MAX)));
        assert_eq!([max_volumes(1, 1, 0), max_volumes(1, 1, -1)], [Some(None); 2]);
        assert_eq!([max_volumes(0, 1, 0), max_volumes(257, 1, 0), max_volumes(1, 4097, 0)], [None; 3]);
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(2000))]

        #[test]
        fn a_version_is_read_by_kubelets_pattern(text in r" ?v?[0129.]{0,7}[-a.+]{0,2}") {
            static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^ *v?((?:0|[1-9][0-9]*)(?:\.[0-9]+)+)").unwrap());
            let numbers = PATTERN.captures(&text).map(|it| it[1].split('.').map(|part| part.parse().unwrap()).collect());
            prop_assert_eq!(parse_version(&text), numbers);
        }
    }
}
