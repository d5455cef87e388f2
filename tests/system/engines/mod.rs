//! The runtime and the volume driver, under a real Docker, Compose and Podman.

mod compose;
mod crashes;
mod machine;
mod podman;

use crate::guest::Guest;
use crate::support::*;
use machine::{Engine, IMAGE, Machine, REQUEST};
