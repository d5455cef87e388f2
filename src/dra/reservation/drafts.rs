//! Gets the resource claims of an order: the named ones from the server, and the generated ones from their recipes.

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Reservation;
use crate::dra::cache::version_from;
use crate::dra::objects::ResourceClaim;
use crate::dra::owner::Message;
use crate::dra::recipe::class_template;
use crate::dra::writer::Stored;
use crate::dra::{ClaimKey, Generated, Recipe};
use crate::kube::ApiPath;
use crate::kube::json::{MAX_DEPTH, depth_of};
use crate::rpc::Failure;

/// A resource claim before this attempt has written to it.
pub struct Draft {
    pub key: ClaimKey,
    pub claim: ResourceClaim,
    /// The object to create. It is unset for a resource claim that exists.
    pub new_object: Option<Value>,
}

impl Reservation {
    pub(super) fn draft(&self, key: &ClaimKey) -> Result<Draft, Failure> {
        let new_object = match self.order.generated.iter().find(|generated| generated.key == *key) {
            Some(generated) => Some(self.generate(generated)?),
            None => None,
        };
        let claim = match &new_object {
            Some(object) => ResourceClaim::deserialize(object),
            None => ResourceClaim::deserialize(self.fetch(key)?),
        };
        // The cause is left out, since it could quote a secret.
        let malformed = |_| Failure::lasting(format!("the resourceclaim {key} is malformed; create it anew"));
        Ok(Draft { key: key.clone(), claim: claim.map_err(malformed)?, new_object })
    }

    fn fetch(&self, key: &ClaimKey) -> Result<Value, Failure> {
        let Some(Stored { claim, maker, json }) = self.writer.get(key)? else {
            let reason = format!(
                "there is no resourceclaim {key}; make it with `nodeplug apply -f`, or see `nodeplug get resourceclaims`"
            );
            return Err(self.await_change(key, 0, reason));
        };
        if maker.is_some() {
            return Err(Failure::lasting(format!(
                "the resourceclaim {key} was made for another grant, and goes with it; to share devices, make a \
                 claim with `nodeplug apply -f`"
            )));
        }
        let is_reserved = self.writer.marks().reservations(&claim).contains(&self.order.consumer.uid);
        if claim.metadata.deletion_timestamp.is_some() && !is_reserved {
            let reason = format!("the resourceclaim {key} is being deleted; create it anew");
            return Err(self.await_change(key, version_from(&claim.metadata.resource_version), reason));
        }
        parse(&json, &format!("the resourceclaim {key}"))
    }

    fn generate(&self, generated: &Generated) -> Result<Value, Failure> {
        let template = match &generated.recipe {
            Recipe::Class { class, requests, .. } => class_template(class, requests),
            Recipe::Template(key) => self.fetch_template(key)?,
        };
        let mut object = generated.object(&template);
        self.writer.marks().mark_as_generated(&mut object, &generated.key);
        Ok(object)
    }

    /// Returns the template's `spec`.
    fn fetch_template(&self, key: &ClaimKey) -> Result<Value, Failure> {
        let path = ApiPath::of::<ResourceClaimTemplate>().within(&key.namespace).named(&key.name);
        let Some(json) = self.writer.cluster.api.get::<Box<RawValue>>(&path)? else {
            if self.order.turn.will_wait {
                self.writer.owner.tell(Message::FollowTemplates);
            }
            let reason = format!(
                "there is no resourceclaimtemplate {key}; make it with `nodeplug apply -f`, or see \
                 `nodeplug get resourceclaimtemplates`"
            );
            self.leave_line();
            return Err(Failure::postponed(reason));
        };
        let template = parse(json.get(), &format!("the resourceclaimtemplate {key}"))?;
        Ok(template["spec"].clone())
    }
}

/// `json` is well-formed, so only its depth can keep it from being parsed.
fn parse(json: &str, title: &str) -> Result<Value, Failure> {
    serde_json::from_str(json).ok().filter(|object| depth_of(object) <= MAX_DEPTH).ok_or_else(|| {
        Failure::lasting(format!(
            "{title} nests deeper than {MAX_DEPTH} levels; flatten its opaque parameters"
        ))
    })
}
