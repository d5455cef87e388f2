//! A plan that runs in the foreground, without systemd, for `nodeplug check -f`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::plan::Plan;
use super::record::{Install, Revision};
use super::session::News;
use super::{images, objects, pod};
use crate::base::threads::Cancel;
use crate::kube::Api;
use crate::kube::server::Kind;

/// The check's API has no storage objects, and the check makes the DeviceClass that it needs.
const APPLIED_KINDS: [Kind; 2] = [Kind::Namespace, Kind::ConfigMap];

pub struct Trial {
    name: String,
    revision: Revision,
}

/// Dropping it removes whatever Podman still has of the pods, as after a plugin that had to be killed.
pub struct Prepared<'a> {
    install: Install,
    revision: &'a Revision,
    /// Runs the pods until SIGTERM, or until one of their containers ends.
    pub command: Vec<OsString>,
}

impl Trial {
    /// Pulls the images.
    pub fn new(
        mut plan: Plan,
        node_name: &str,
        vendor_cdi_dirs: &[PathBuf],
        report: &dyn Fn(News),
    ) -> Result<Self> {
        plan.require_complete()?;
        // The check calls no controller, and a controller may need an account with its vendor.
        plan.pods.retain(|pod| pod.registers || pod.controller.is_none());
        let mut revision = Revision::new(1, plan, node_name, vendor_cdi_dirs);
        images::gather(&mut revision, report, &Cancel::never())?;
        Ok(Self { name: format!("check-{}-{:08x}", std::process::id(), fastrand::u32(..)), revision })
    }

    /// `api_dir` is both the state directory and the run directory of the check's API.
    pub fn prepare(&self, api_dir: &Path, api: &Api) -> Result<Prepared<'_>> {
        let objects = self.revision.plan.objects.iter();
        for object in objects.filter(|object| APPLIED_KINDS.iter().any(|kind| kind.name() == object.id.kind))
        {
            if objects::find(api, &object.id)?.is_none() {
                objects::put(api, &object.id, &object.content)
                    .with_context(|| format!("cannot apply the {}", object.id))?;
            }
        }
        let install = Install { name: self.name.clone(), state_dir: api_dir.into(), run_dir: api_dir.into() };
        install.save(&self.revision)?;
        install.make_current(&self.revision)?;
        let program = std::env::current_exe().context("cannot find this program's path")?;
        let words = [
            "pod".as_ref(),
            "run".as_ref(),
            "--state-dir".as_ref(),
            api_dir,
            "--run-dir".as_ref(),
            api_dir,
            self.name.as_ref(),
        ];
        let command = [&*program].into_iter().chain(words).map(OsString::from).collect();
        Ok(Prepared { install, revision: &self.revision, command })
    }
}

impl Drop for Prepared<'_> {
    fn drop(&mut self) {
        for pod in &self.revision.plan.pods {
            if let Err(error) = pod::clean(&self.install, self.revision, pod) {
                log::error!("{error:#}");
            }
        }
    }
}
