//! What grants with resource claims need of the owner.

use std::time::{Duration, Instant};

use super::{Owner, Request};
use crate::base::text::listed;
use crate::dra::{DeviceId, Update, no_driver};
use crate::grants::claims;
use crate::grants::record::Grant;
use crate::views::{Health, ResourceClaimView};

/// How long a request sits out the release of another grant, whose devices it may need.
const RELEASE_PATIENCE: Duration = Duration::from_secs(1);

impl Owner {
    pub(super) fn note_claim_update(&mut self, update: Update) {
        let Update::Driver(driver, health) = update else { return self.note_opening() };
        match health {
            Some(health) => self.dra_drivers.insert(driver.clone(), health),
            None => self.dra_drivers.remove(&driver),
        };
        let is_served = |grant: &Grant| grant.claim_devices().any(|device| device.driver == driver);
        let served = self.grants.iter().filter(|(_, entry)| is_served(&entry.grant));
        for name in served.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.announce_health(&name);
            self.advance(&name);
        }
        self.note_opening();
    }

    fn claim_health(&self, device: &DeviceId) -> Health {
        Health::of_report(self.dra_drivers.get(&device.driver).and_then(|health| health.get(device).copied()))
    }

    pub(super) fn claim_views(&self, grant: &Grant) -> Vec<ResourceClaimView> {
        claims::views(&grant.wants.claims, grant.claims(), |device| self.claim_health(device))
    }

    pub(super) fn claim_trouble(&self, grant: &Grant) -> Option<String> {
        if let Some(device) =
            grant.claim_devices().find(|device| !self.dra_drivers.contains_key(&device.driver))
        {
            return Some(no_driver(&device.driver));
        }
        let ill = grant.claim_devices().filter(|device| self.claim_health(device) == Health::Unhealthy);
        let ill =
            listed(ill.map(|device| format!("device {} of {} is unhealthy", device.label(), device.driver)));
        (!ill.is_empty()).then_some(ill)
    }

    /// A grant with claims that will be gone in a moment, as after a `run`, and when to stop waiting for it.
    pub(super) fn leaving_with_claims(&self, request: &Request, now: Instant) -> Option<(&String, Instant)> {
        let until = request.client.as_ref()?.arrived + RELEASE_PATIENCE;
        let mut grants = self.grants.iter().take_while(|_| !request.wants.claims.is_empty() && now < until);
        grants
            .find(|(_, entry)| entry.grant.claims().is_some() && entry.is_leaving())
            .map(|(name, _)| (name, until))
    }
}
