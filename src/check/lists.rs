//! The rules about a device plugin's ListAndWatch stream. Every list that the plugin sends is checked against them.

use std::collections::HashSet;
use std::time::Duration;

use humantime::format_duration;

use super::rules::{Judgement, Rule, Verdicts};
use crate::check::rules::Violation;
use crate::rpc::protos::device_plugin::{Device, ListAndWatchResponse};
use crate::rpc::{Code, StreamItem, decode};

/// gRPC's default, which kubelet keeps.
const MAX_LIST_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Lists {
    /// The healthy devices of the latest list.
    pub healthy: Option<Vec<String>>,
    /// Why kubelet would have stopped listening to the stream.
    end: Option<String>,
}

impl Lists {
    pub fn has_answered(&self) -> bool {
        self.healthy.is_some() || self.end.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.healthy.is_some() && self.end.is_none()
    }

    pub fn note(&mut self, item: StreamItem, verdicts: &mut Verdicts) {
        let too_large =
            |size: &str| format!("a list has {size} bytes, and kubelet takes up to {MAX_LIST_BYTES}");
        let (broken_rule, end) = match item {
            _ if self.end.is_some() => return,
            StreamItem::Message(list) if list.bytes.len() > MAX_LIST_BYTES => {
                (Rule::ListSize, too_large(&list.bytes.len().to_string()))
            }
            StreamItem::Message(list) => match decode::<ListAndWatchResponse>(&list.bytes) {
                Ok(decoded) => return self.note_list(&decoded.devices, list.bytes.len(), verdicts),
                Err(cause) => (Rule::Lists, format!("a list is malformed: {cause}")),
            },
            StreamItem::End(Err(error)) if error.has_code(Code::RESOURCE_EXHAUSTED) => {
                (Rule::ListSize, error.to_string())
            }
            StreamItem::End(end) => {
                let rule = if self.healthy.is_some() { Rule::StreamStaysOpen } else { Rule::Lists };
                (
                    rule,
                    end.map_or_else(|error| error.to_string(), |()| "the plugin ended the stream".to_owned()),
                )
            }
        };
        verdicts.judge(broken_rule, Err(Violation(end.clone())));
        self.end = Some(end);
    }

    fn note_list(&mut self, devices: &[Device], size: usize, verdicts: &mut Verdicts) {
        let healthy = devices.iter().filter(|device| device.health == "Healthy");
        let mut healthy: Vec<_> = healthy.map(|device| device.id.clone()).collect();
        healthy.sort();
        healthy.dedup();
        verdicts
            .judge(Rule::Lists, Ok(format!("{} of {} devices are healthy", healthy.len(), devices.len())));
        verdicts.judge(Rule::ListSize, Ok(format!("{size} bytes, of up to {MAX_LIST_BYTES}")));
        verdicts.judge(Rule::DeviceIds, judge_ids(devices));
        verdicts.judge(Rule::DeviceHealth, judge_health(devices));
        self.healthy = Some(healthy);
    }

    /// Gives the verdicts that only the passing of time can decide.
    pub fn conclude(&self, waited: Duration, verdicts: &mut Verdicts) {
        if self.is_open() {
            verdicts.judge(Rule::StreamStaysOpen, Ok("it is still open".to_owned()));
        } else if !self.has_answered() {
            verdicts.judge(
                Rule::Lists,
                Err(Violation(format!("no list has come within {}", format_duration(waited)))),
            );
        }
    }
}

fn judge_ids(devices: &[Device]) -> Judgement {
    let mut seen = HashSet::new();
    match devices.iter().map(|device| &*device.id).find(|id| id.is_empty() || !seen.insert(*id)) {
        Some("") => Err(Violation("a device has no ID".to_owned())),
        Some(id) => Err(Violation(format!("{id:?} is listed twice, and kubelet counts it once"))),
        None => Ok("each is listed once".to_owned()),
    }
}

fn judge_health(devices: &[Device]) -> Judgement {
    match devices.iter().find(|device| !["Healthy", "Unhealthy"].contains(&&*device.health)) {
        Some(Device { id, health, .. }) => {
            Err(Violation(format!("{id:?} has the health {health:?}, which kubelet takes for unhealthy")))
        }
        None => Ok("each is Healthy or Unhealthy".to_owned()),
    }
}
