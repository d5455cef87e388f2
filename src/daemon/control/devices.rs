//! Listing the devices of both kinds, and cordoning them.

use super::{Control, require_admin};
use crate::base::error::Invalid;
use crate::base::text::{clipped, counting_order, listed};
use crate::base::threads::NoAnswer;
use crate::base::timestamp::Timestamp;
use crate::grants::Withheld;
use crate::plugins::devices::physical_id;
use crate::rpc::protos::control::{CordonRequest, CordonResponse};
use crate::rpc::{Code, Status};
use crate::views::{CordonView, DeviceName, DeviceView, ResourceView};

const MAX_REASON_BYTES: usize = 256;

impl Control {
    /// A plugin's resource wins over a DRA driver or a DeviceClass of the same name.
    pub(super) fn resource_views(&self, name: Option<&str>) -> Result<Vec<ResourceView>, NoAnswer> {
        let resources = self.devices.resources()?;
        let mut holders = self.grants.holders(name)?;
        let withheld = self.grants.withheld()?;
        let chosen = resources.iter().filter(|resource| name.is_none_or(|name| name == resource.name));
        let mut views: Vec<_> = chosen
            .map(|resource| {
                let holders = holders.remove(&resource.name).unwrap_or_default();
                resource.view(&holders, |id| withheld.has(&resource.name, id))
            })
            .collect();
        if name.is_none() || views.is_empty() {
            views.extend(self.claims.describe(name)?);
        }
        views.iter_mut().for_each(|view| sort_and_add_reasons(view, &withheld));
        Ok(views)
    }

    /// The totals of the resources and of the DRA drivers.
    pub(super) fn supplies(&self) -> Result<Vec<ResourceView>, NoAnswer> {
        let resources = self.devices.resources()?;
        let mut holders = self.grants.holders(None)?;
        let withheld = self.grants.withheld()?;
        let totals = resources.iter().map(|resource| {
            let holders = holders.remove(&resource.name).unwrap_or_default();
            resource.totals(&holders, |id| withheld.has(&resource.name, id))
        });
        Ok(totals.chain(self.claims.report()?.drivers).collect())
    }

    pub(super) fn cordon(&self, uid: u32, request: CordonRequest) -> Result<CordonResponse, Status> {
        require_admin(uid, "cordon or uncordon a device")?;
        let CordonRequest { resource, id, reason, is_lifted, .. } = request;
        if reason.len() > MAX_REASON_BYTES {
            return Err(Invalid(format!("a reason has up to {MAX_REASON_BYTES} bytes; shorten it")).into());
        }
        let written = DeviceName { resource, id };
        let notice = if is_lifted { self.lift_cordon(written)? } else { self.add_cordon(&written, reason)? };
        Ok(CordonResponse { notice: notice.unwrap_or_default(), ..Default::default() })
    }

    fn add_cordon(&self, written: &DeviceName, reason: String) -> Result<Option<String>, Status> {
        let (device, views) = self.find_device(written)?;
        // A second cordon changes only the reason, and only if it has one.
        let earlier = self.grants.withheld()?.cordons().find(|it| it.device == device).cloned();
        let cordon = match earlier {
            Some(earlier) if reason.is_empty() => earlier,
            Some(earlier) => CordonView { reason, ..earlier },
            None => CordonView { device: device.clone(), reason, since: Timestamp::now() },
        };
        self.grants.set_cordon(device, Some(cordon))?;
        let holders = listed(views.iter().filter_map(|view| view.grant.as_ref()));
        let notice = format!(
            "it stays with {holders} until that is released; `nodeplug release --force` ends a grant now"
        );
        Ok((!holders.is_empty()).then_some(notice))
    }

    fn lift_cordon(&self, written: DeviceName) -> Result<Option<String>, Status> {
        let withheld = self.grants.withheld()?;
        let is_cordoned = |device: &DeviceName| withheld.cordons().any(|cordon| cordon.device == *device);
        // A cordon outlasts its device, so its own name needs no plugin.
        let device = if is_cordoned(&written) { written } else { self.find_device(&written)?.0 };
        if !is_cordoned(&device) {
            return Ok(Some(match withheld.cordon_of(&device.resource, &device.id) {
                Some(CordonView { device: whole, .. }) => {
                    return Err(Invalid(format!(
                        "the cordon is on all replicas of {0}; uncordon {0}",
                        whole.id
                    ))
                    .into());
                }
                None => "it had no cordon, so nothing has changed".to_owned(),
            }));
        }
        self.grants.set_cordon(device, None).map(|()| None)
    }

    /// Returns the name under which a device is cordoned, and the device or its replicas. A DRA device may be named
    /// through a class, and without its pool.
    fn find_device(
        &self,
        DeviceName { resource, id }: &DeviceName,
    ) -> Result<(DeviceName, Vec<DeviceView>), Status> {
        let not_found = |error: String| Status::new(Code::NOT_FOUND, error);
        let Some(view) = self.resource_views(Some(resource))?.pop() else {
            return Err(not_found(format!(
                "there is no resource {}; `nodeplug get devices` lists them",
                clipped(resource)
            )));
        };
        let is_meant = |device: &DeviceView| match device.driver {
            _ if device.id == *id => true,
            Some(_) => device.id.rsplit('/').next() == Some(id),
            None => physical_id(&device.id) == id,
        };
        let meant: Vec<_> = view.devices.into_iter().filter(is_meant).collect();
        let name = match &meant[..] {
            [] => {
                let error = format!(
                    "{resource} has no device {:?}; `nodeplug get devices {resource}` lists them",
                    clipped(id)
                );
                return Err(not_found(error));
            }
            [DeviceView { driver: Some(driver), id, .. }] => {
                DeviceName { resource: driver.clone(), id: id.clone() }
            }
            [DeviceView { driver: Some(_), .. }, ..] => {
                return Err(
                    Invalid(format!("several devices are called {id}; write DRIVER POOL/{id}")).into()
                );
            }
            _ => DeviceName { resource: resource.clone(), id: id.clone() },
        };
        Ok((name, meant))
    }
}

/// Puts the devices in the order in which people count them, and adds why each is withheld.
fn sort_and_add_reasons(ResourceView { name, devices, .. }: &mut ResourceView, withheld: &Withheld) {
    devices.sort_by(|a, b| counting_order(&a.id).cmp(&counting_order(&b.id)));
    for device in devices {
        let resource = device.driver.as_ref().unwrap_or(name);
        device.cordon = withheld.cordon_of(resource, &device.id).cloned();
        device.outsiders = withheld.outsiders_of(resource, &device.id).cloned().collect();
    }
}
