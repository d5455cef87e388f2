//! This node's part in growing a cluster's volume. The resizer grows the volume, and leaves its file system to us.

use serde_json::{Value, json};

use super::writes::{Purpose, Written, patch};
use super::{News, Owner, place, secrets};
use crate::base::threads::tell;
use crate::kube::Size;
use crate::rpc::Failure;
use crate::storage::objects::Claim;
use crate::storage::volumes::{Session, Source};
use crate::telemetry::events::Event;

impl Owner {
    /// Returns whether it has begun any work.
    pub(super) fn grow(&mut self, claim: &Claim) -> bool {
        let Some(volume) = self.catalog.volume_of(claim) else { return false };
        let Source::Csi(source) = self.catalog.source(claim, &volume) else { return false };
        let pending = claim.pending_node_size(&volume);
        let reached = claim.grows_on_every_node().then(|| Size::of(claim.capacity()));
        let Some(size) = pending.or(reached) else { return false };

        let (id, cluster, claim_then) = (source.id(), self.cluster.clone(), claim.clone());
        let work = move |session: &mut Session| -> Result<_, Failure> {
            let is_grown = session.is_mounted()
                && session.expand_on_node(&source, size.bytes(), &secrets(cluster.clone()))?;
            if !is_grown || pending.is_none() {
                return Ok(Ok(Written::Nothing));
            }
            let (key, change) = (claim_then.key(), grown_status(&claim_then, size));
            let event = Event::ClaimResized { claim: key.label(), capacity: size.to_string() };
            Ok(patch(
                &cluster,
                &place(&key).status(),
                claim_then.into(),
                change,
                Purpose::Announce(event.into()),
            ))
        };
        let (key, inbox) = (claim.key(), self.news.0.clone());
        self.busy.insert(key.clone());
        self.around.volumes.run(id, work, move |result| {
            let written = result.unwrap_or_else(|failure| Err(format!("cannot grow it yet: {failure}")));
            tell(&inbox, News::Written(key, written));
        });
        true
    }
}

fn grown_status(claim: &Claim, size: Size) -> Value {
    let conditions = claim.0.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let others: Vec<_> = conditions.filter(|condition| !condition.type_.contains("Resiz")).collect();
    let capacity = size.max(Size::of(claim.capacity())).as_resources();
    json!({ "status": { "capacity": capacity, "conditions": others, "allocatedResourceStatuses": null } })
}
