//! Finds the machine's programs. `nodeplug-runtime` includes this file, so it must use nothing else of the crate.

use std::env;
use std::path::PathBuf;

/// Podman makes some calls to a runtime with no `PATH`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn find_program(name: &str) -> Option<PathBuf> {
    let own_path = env::var_os("PATH").unwrap_or_default();
    let dirs =
        env::split_paths(&own_path).chain(env::split_paths(USUAL_PATH)).filter(|dir| dir.is_absolute());
    dirs.map(|dir| dir.join(name)).find(|file| file.is_file())
}
