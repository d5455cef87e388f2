//! Finds, creates and deletes the claims behind the engines' volumes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::core::{Engine, own_claim};
use super::error::Refusal;
use super::options::NewClaim;
use crate::base::threads::{Backoff, Cancel};
use crate::grants::Grants;
use crate::kube::{Annotated, DEFAULT_NAMESPACE, Size, text};
use crate::rpc::{Caller, Status};
use crate::storage::binder::{Binder, Terms};
use crate::storage::objects::annotation::{CREATED_BY_ENGINE, ENGINE_VOLUME, SELECTED_NODE};
use crate::storage::objects::{Actor, Claim, Key, Kind, Object, Owned, decode};

const DEFAULT_BYTES: i64 = 1 << 30;
/// Docker waits 2 minutes for a volume to be created. After this time, the first mount does the rest of the waiting.
const CREATE_PATIENCE: Duration = Duration::from_secs(100);
const PAUSES: Backoff = Backoff { first: Duration::from_millis(2), longest: Duration::from_millis(200) };

#[derive(Clone)]
pub struct Claims {
    pub binder: Binder,
    pub grants: Grants,
    pub node_name: String,
}

impl Claims {
    /// Finds a claim that an engine may have. To an engine, any other claim does not exist.
    pub fn find(&self, key: &Key) -> Result<Option<Arc<Claim>>, Refusal> {
        Ok(self.any_claim(key)?.filter(|claim| obstacle(claim).is_none()))
    }

    /// As [`Self::find`], but it says why there is none.
    pub fn require(&self, key: &Key) -> Result<Arc<Claim>, Refusal> {
        let claim = self.any_claim(key)?.ok_or_else(|| Refusal::Failed(key.missing()))?;
        obstacle(&claim).map_or(Ok(claim), |obstacle| Err(Refusal::Failed(format!("the {key} {obstacle}"))))
    }

    /// Lists the claims that an engine can have with no option.
    pub fn by_volume_name(&self) -> Result<Vec<(String, Arc<Claim>)>, Refusal> {
        let named = self.list(Kind::Claim, None)?.into_iter().filter_map(|object| {
            let Object::Claim(claim) = object else { return None };
            let key = claim.key();
            let given_name = claim.0.metadata.annotation(ENGINE_VOLUME).filter(|name| own_claim(name) == key);
            let name = given_name.unwrap_or(&key.name).to_owned();
            (key.namespace == DEFAULT_NAMESPACE && obstacle(&claim).is_none()).then_some((name, claim))
        });
        Ok(named.collect())
    }

    /// Creates a volume's claim, and waits until it is bound or waits for a mount. A claim that fails is deleted again.
    pub fn create(
        &self,
        volume: &str,
        order: NewClaim,
        engine: Engine,
        caller: &Caller,
    ) -> Result<(), Refusal> {
        let key = own_claim(volume);
        if self.any_claim(&key)?.is_some() {
            return check_same(&*self.require(&key)?, &order);
        }
        self.apply(&self.manifest(volume, order, engine)?)?;
        let deadline = Instant::now() + CREATE_PATIENCE;
        let look = || match self.any_claim(&key) {
            // A driver that is still at work, as on a large copy, may answer ABORTED or not at all.
            Ok(Some(claim)) if claim.is_provisioning() || reason_of(&claim) == "Provisioning" => Err(()),
            found => Ok(found),
        };
        let found =
            PAUSES.retry(&Cancel::never(), look, |()| Instant::now() < deadline && !caller.has_gone());
        let Ok(Some(claim)) = found.unwrap_or(Ok(None)) else { return Ok(()) };
        if claim.is_bound() || reason_of(&claim) == "WaitForFirstConsumer" {
            return Ok(());
        }
        self.binder.delete(daemon(), key, false)?;
        let cause = claim.condition().map_or("", |condition| text(&condition.message));
        Err(Refusal::Failed(format!("cannot make a volume for it: {cause}")))
    }

    fn manifest(&self, volume: &str, order: NewClaim, engine: Engine) -> Result<Value, Refusal> {
        let (source_size, original) =
            order.source.as_ref().map(|key| self.look_at_source(key)).transpose()?.unwrap_or_default();
        let size = order.size.or(source_size).unwrap_or(Size::from_bytes(DEFAULT_BYTES));
        let class = order.class.or_else(|| Some(original?.class()?.to_owned()));
        let mut manifest = json!({
            "apiVersion": Kind::Claim.api_version(),
            "kind": Kind::Claim.name(),
            "metadata": {
                "name": own_claim(volume).name,
                "annotations": { ENGINE_VOLUME: volume, CREATED_BY_ENGINE: engine },
            },
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "resources": { "requests": { "storage": size.to_string() } },
                "storageClassName": class,
            },
        });
        if let Some(Key { kind, namespace, name }) = order.source {
            let group = kind.api_version().split_once('/').map(|(group, _)| group);
            manifest["spec"]["dataSourceRef"] =
                json!({ "apiGroup": group, "kind": kind, "namespace": namespace, "name": name });
            // The data is to be copied now, even if the class waits for a first consumer.
            manifest["metadata"]["annotations"][SELECTED_NODE] = self.node_name.as_str().into();
        }
        Ok(manifest)
    }

    /// Returns the size that a copy of the source needs, and the claim that its data is from, as far as they are known.
    fn look_at_source(&self, key: &Key) -> Result<(Option<Size>, Option<Arc<Claim>>), Refusal> {
        if key.kind == Kind::Claim {
            let claim = self.require(key)?;
            return Ok((Some(claim.request().max(Size::of(claim.capacity()))), Some(claim)));
        }
        let Some(Object::Snapshot(snapshot)) = self.list(key.kind, Some(key))?.pop() else {
            return Err(Refusal::Failed(key.missing()));
        };
        if let Some(member) = snapshot.metadata.member() {
            return Err(Refusal::Failed(format!("the {key} belongs to user {member}; name one of root's")));
        }
        let original = snapshot.claim().map(|claim| self.any_claim(&claim)).transpose()?.flatten();
        let size = snapshot.status.restore_size.as_ref().and_then(|size| size.0.parse().ok());
        Ok((size.or(original.as_ref().map(|claim| claim.request())), original))
    }

    /// Deletes a volume's claim if this engine has created it. Any other claim stays as it is.
    pub fn delete(&self, volume: &str, engine: Engine) -> Result<(), Refusal> {
        let key = own_claim(volume);
        let Some(claim) = self.find(&key)? else { return Ok(()) };
        let metadata = &claim.0.metadata;
        if metadata.annotation(ENGINE_VOLUME) != Some(volume)
            || metadata.annotation(CREATED_BY_ENGINE) != Some(&engine.to_string())
        {
            log::info!(
                "{engine} has removed the volume {volume}; the {key} stays, since {engine} has not created it"
            );
            return Ok(());
        }
        if let Some(notice) = self.binder.delete(daemon(), key, false)? {
            log::info!("{engine} has removed the volume {volume}; {notice}");
        }
        Ok(())
    }

    fn apply(&self, manifest: &Value) -> Result<(), Refusal> {
        let manifest = decode("its claim", &manifest.to_string())?;
        let actor = daemon();
        let storage_limit = self.grants.storage_limit(actor.uid).map_err(Status::from)?;
        let terms = Terms { actor, storage_limit, is_dry_run: false };
        let outcome = self.binder.apply(terms, vec![Ok(vec![manifest])])?.pop();
        Ok(outcome.transpose().map(drop)?)
    }

    fn any_claim(&self, key: &Key) -> Result<Option<Arc<Claim>>, Refusal> {
        let Some(Object::Claim(claim)) = self.list(Kind::Claim, Some(key))?.pop() else { return Ok(None) };
        Ok(Some(claim))
    }

    fn list(&self, kind: Kind, only: Option<&Key>) -> Result<Vec<Object>, Refusal> {
        self.binder
            .list(kind, only.cloned())
            .map_err(|status| Refusal::CannotTell(status.message().to_owned()))
    }
}

/// Only root and the daemon's user can reach the socket.
fn daemon() -> Actor {
    Actor::new(rustix::process::geteuid().as_raw())
}

/// Says why an engine cannot have the claim.
fn obstacle(claim: &Claim) -> Option<String> {
    if let Some(member) = claim.member() {
        // Otherwise a member could get a container's data by making a claim with the name of its volume.
        Some(format!("belongs to user {member}, and an engine gets only root's claims; choose another name"))
    } else if claim.is_block() {
        Some("is a block volume; ask for it with volume= in the container's annotation".to_owned())
    } else {
        claim.is_being_deleted().then(|| "is being deleted; wait for that".to_owned())
    }
}

fn reason_of(claim: &Claim) -> &str {
    claim.condition().map_or("", |condition| text(&condition.reason))
}

/// Creating a volume is safe to repeat, as long as the options do not ask for another.
fn check_same(claim: &Claim, order: &NewClaim) -> Result<(), Refusal> {
    let is_same = order.class.as_deref().is_none_or(|class| claim.class() == Some(class))
        && order.size.is_none_or(|size| claim.request() >= size)
        && (order.source.is_none() || claim.source() == order.source);
    if is_same {
        return Ok(());
    }
    Err(Refusal::Failed(format!(
        "the {} exists, and is not as the options say; choose another name",
        claim.key()
    )))
}
