//! One ListAndWatch message, decoded.

use protobuf::CodedInputStream;
use protobuf::rt::{WireType, skip_field_for_tag};

use crate::rpc::{self, protos::device_plugin as wire};

const MAX_DEVICES: usize = 1_000_000;
/// The limit for one entry. An ID, a health and a few NUMA nodes take far less.
const MAX_DEVICE_BYTES: u32 = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: String,
    pub healthy: bool,
    pub numa_nodes: Vec<i64>,
}

/// The physical device behind an ID. Time slices and other replicas are named `DEVICE::N`.
pub fn physical_id(id: &str) -> &str {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    id.rsplit_once("::").filter(|(_, replica)| is_number(replica)).map_or(id, |(device, _)| device)
}

/// Sorted by ID, with each ID once.
#[derive(Debug, Default)]
pub struct DeviceList {
    devices: Vec<Device>,
    healthy: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum BadList {
    #[error("the device list is malformed: {0}; check the plugin's log")]
    Malformed(#[from] protobuf::Error),
    #[error("the device list has more than {MAX_DEVICES} devices; configure the plugin to offer fewer")]
    TooMany,
    #[error(
        "the device list has an entry of more than {MAX_DEVICE_BYTES} bytes; the plugin must use shorter IDs"
    )]
    EntryTooLarge,
}

impl DeviceList {
    /// Decodes one entry at a time, so that the limits apply before the memory is spent.
    pub fn decode(message: &[u8]) -> Result<Self, BadList> {
        // The tag of the field `devices`. A tag has the field's number above the bits of its wire type.
        const FIELD_NUMBER: u32 = 1;
        const WIRE_TYPE_BITS: u32 = 3;
        const DEVICES_TAG: u32 = FIELD_NUMBER << WIRE_TYPE_BITS | WireType::LengthDelimited as u32;
        let mut input = CodedInputStream::from_bytes(message);
        let mut devices = Vec::new();
        while let Some(tag) = input.read_raw_tag_or_eof()? {
            if tag != DEVICES_TAG {
                skip_field_for_tag(tag, &mut input)?;
                continue;
            }
            let length = input.read_raw_varint32()?;
            if length > MAX_DEVICE_BYTES {
                return Err(BadList::EntryTooLarge);
            }
            if devices.len() == MAX_DEVICES {
                return Err(BadList::TooMany);
            }
            let device: wire::Device = rpc::decode(&input.read_raw_bytes(length)?)?;
            let numa_nodes = device.topology.nodes.iter().map(|node| node.id).collect();
            devices.push(Device { healthy: device.health == "Healthy", id: device.id, numa_nodes });
        }
        Ok(Self::new(devices))
    }

    /// An ID that is listed twice counts once, and is healthy only if both entries say so.
    pub fn new(mut devices: Vec<Device>) -> Self {
        devices.sort_by(|a, b| (&a.id, a.healthy).cmp(&(&b.id, b.healthy)));
        devices.dedup_by(|later, first| later.id == first.id);
        Self { healthy: devices.iter().filter(|device| device.healthy).count(), devices }
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn healthy(&self) -> usize {
        self.healthy
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn decodes_the_wire_format() {
        let message = [
            &b"\x0a\x12\x0a\x01b\x12\x07Healthy\x1a\x04\x0a\x02\x08\x03"[..],
            b"\x10\x01", // A field of a later API version.
            b"\x0a\x0c\x0a\x01a\x12\x07Healthy",
            b"\x0a\x0c\x0a\x01a\x12\x07healthy",
        ];
        let list = DeviceList::decode(&message.concat()).unwrap();
        let device = |id: &str, healthy, numa_nodes| Device { id: id.to_owned(), healthy, numa_nodes };
        assert_eq!(list.devices(), [device("a", false, vec![]), device("b", true, vec![3])]);
        assert_eq!(list.healthy(), 1);
    }

    #[test]
    fn refuses_what_is_past_the_limits() {
        assert!(DeviceList::decode(&b"\x0a\x00".repeat(MAX_DEVICES)).is_ok());
        assert!(matches!(DeviceList::decode(&b"\x0a\x00".repeat(MAX_DEVICES + 1)), Err(BadList::TooMany)));
        assert!(matches!(DeviceList::decode(b"\x0a\x81\x20"), Err(BadList::EntryTooLarge)));
        for cut_short in [&b"\x0a\x05\x0a"[..], b"\x0a\x02\x1a\x01"] {
            assert!(matches!(DeviceList::decode(cut_short), Err(BadList::Malformed(_))));
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(20_000))]

        #[test]
        fn what_it_accepts_the_generated_decoder_reads_alike(
            bytes in prop::collection::vec(prop::sample::select(&b"\x00\x01\x02\x03\x08\x0a\x0a\x0a\x12\x1aa\xff"[..]), 0..12),
        ) {
            if let Ok(list) = DeviceList::decode(&bytes) {
                let mut ids: Vec<_> = rpc::decode::<wire::ListAndWatchResponse>(&bytes)?.devices.into_iter().map(|device| device.id).collect();
                ids.sort();
                ids.dedup();
                prop_assert_eq!(list.devices().iter().map(|device| device.id.clone()).collect::<Vec<_>>(), ids);
            }
        }
    }
}
