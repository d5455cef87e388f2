//! `nodeplug install`: runs a plugin from its vendor's manifests, in Podman's containers under systemd.
//!
//! `core` turns manifests into a [`Plan`]. An install stores that plan as a revision, and writes a unit for each pod and
//! each container. The units hold only names: they run `nodeplug pod`, which reads the revision and calls Podman.

mod changeover;
mod controllers;
mod core;
mod images;
mod installer;
mod journal;
mod list;
mod objects;
mod plan;
pub mod pod;
mod podman;
mod program;
mod record;
mod registration;
mod rivals;
mod session;
mod systemd;
mod text;
mod trial;
mod uninstall;
pub mod views;

pub use self::core::{Choices, Machine, Manifests, StoredObjects, plan};
pub use installer::Installer;
pub use journal::Log;
pub use list::{InstallView, list};
pub use objects::stored_objects;
pub use plan::{LeftOut, Plan, Propagation};
pub use record::{Install, check_install_name};
pub use session::{News, Session, require_root};
pub use trial::Trial;
pub use uninstall::uninstall;
pub use views::PlanView;
