//! What `nodeplug-runtime` runs to create a container that asks for a grant.
//!
//! The grant is tied to this process, which then becomes the real runtime. The grant's OCI hook ties it to the
//! container too. The daemon releases it once both are gone, so no call to `delete` is needed, and none can be missed.

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::args::OciRuntime;
use super::oci_hook::PATIENCE;
use crate::base::text::printable;
use crate::daemon::control::client::Client;
use crate::grants::{REQUEST_KEYS, parse_request};
use crate::rpc::protos::control::AcquireRequest;
use crate::workloads::cdi::read_edits;
use crate::workloads::oci::{Config, REQUEST, check_not_from_image, report_refusal};

/// Podman gives up after 4 minutes, and leaves the runtime running. It would then never start the container.
const LONGEST_WAIT_UNDER_PODMAN: Duration = Duration::from_secs(180);
/// Engines show this many characters of a container's ID.
const SHORT_ID_LENGTH: usize = 12;

pub fn create(flags: &OciRuntime) -> ! {
    let Err(error) = hand_over(flags);
    report_refusal(flags.log.as_deref(), &printable(&format!("{error:#}")));
    process::exit(1)
}

fn hand_over(flags: &OciRuntime) -> Result<Infallible> {
    let mut config = Config::read(&flags.bundle)?;
    let request =
        read_request(&config, flags).with_context(|| format!("cannot take the annotation {REQUEST}"))?;
    let spec_file = acquire(request, flags).context("cannot give the container what it asks for")?;
    config.apply(read_edits(spec_file.as_ref())?)?;
    config.write()?;
    let cause = Command::new(&flags.runtime).args(&flags.arguments).exec();
    Err(anyhow!("cannot run {}: {cause}; install it again", flags.runtime.display()))
}

fn read_request(config: &Config, flags: &OciRuntime) -> Result<AcquireRequest> {
    check_not_from_image(&flags.bundle, &flags.id)?;
    if let Some(key) = REQUEST_KEYS.iter().find(|key| config.annotation(key).is_some()) {
        bail!(
            "{key}= has become an annotation of its own, since Podman 4 splits at each comma; put the whole \
             annotation in double quotes, and those in single ones"
        );
    }
    let mut request = parse_request(config.annotation(REQUEST).unwrap_or_default())?;
    ensure!(
        config.annotation("io.container.manager") != Some("libpod")
            || Duration::from_millis(request.wait_millis) <= LONGEST_WAIT_UNDER_PODMAN,
        "Podman does not wait that long for a container; ask for wait={} at most",
        humantime::format_duration(LONGEST_WAIT_UNDER_PODMAN)
    );
    // Each start has a name of its own, since the grant of the previous start may still wait for a hook.
    let short_id: String =
        flags.id.chars().filter(char::is_ascii_alphanumeric).take(SHORT_ID_LENGTH).collect();
    request.name = format!("container-{short_id}-{:04x}", fastrand::u16(..));
    request.container_id.clone_from(&flags.id);
    request.tied_to_caller = true;
    Ok(request)
}

/// Returns the file of the grant's spec. Asking again after the daemon restarts is safe, since a repeated request
/// gets the same grant.
fn acquire(request: AcquireRequest, flags: &OciRuntime) -> Result<String> {
    let began = Instant::now();
    let wait = Duration::from_millis(request.wait_millis);
    let attempt = |client: &Client| {
        let left = wait.saturating_sub(began.elapsed());
        let wait_millis = left.as_micros().div_ceil(1000).try_into().unwrap_or(u64::MAX);
        client.acquire(&AcquireRequest { wait_millis, ..request.clone() }, || {})
    };
    Ok(Client::persist(&flags.daemon.run_dir, began + wait.max(PATIENCE), |_| {}, attempt)?.spec_file)
}
