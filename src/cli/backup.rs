//! The subcommands that back the store up and restore it.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::args::Backup;
use super::output::Stdout;
use super::queries::parse;
use crate::base::text::printable;
use crate::daemon::control::client::{Client, Failure};
use crate::daemon::{Locks, Stored, mirror};
use crate::store::{self, Contents, StagedBackup};
use crate::views::StatusView;

/// This is long because the daemon first waits for the hooks that are running.
const RESTART_PATIENCE: Duration = Duration::from_secs(120);

pub fn back_up(flags: &Backup) -> Result<()> {
    let daemon = find_daemon(flags)?;
    store::back_up(&state_dir(flags, daemon.as_ref()), &flags.file, read_all)?;
    Ok(writeln!(
        Stdout,
        "Wrote {}. It holds the secrets, so keep it private.",
        printable(&flags.file.to_string_lossy())
    )?)
}

pub fn restore(flags: &Backup) -> Result<()> {
    let daemon = find_daemon(flags)?;
    let state_dir = state_dir(flags, daemon.as_ref());
    let staged = StagedBackup::in_dir(&state_dir);
    let _lock = daemon.is_none().then(|| Locks::of_store(&state_dir)).transpose()?;
    staged.stage(&flags.file, read_all)?;
    match daemon {
        Some(before) => restore_through_daemon(flags, &before, &staged)?,
        None => staged.put_in_place(mirror(&flags.daemon.run_dir)?)?,
    }
    let file = printable(&flags.file.to_string_lossy());
    let replaced = printable(&staged.replaced().to_string_lossy());
    Ok(writeln!(
        Stdout,
        "Restored {file}. The store that it replaces, if there was one, is kept as {replaced}."
    )?)
}

fn read_all(contents: Contents) -> Result<()> {
    Stored::read(contents).map(drop)
}

fn restore_through_daemon(flags: &Backup, before: &StatusView, staged: &StagedBackup) -> Result<()> {
    let run_dir = &flags.daemon.run_dir;
    match Client::connect(run_dir)?.restore() {
        // The daemon may have stopped before its answer went out.
        Err(failure) if !failure.may_pass() => {
            staged.discard();
            return Err(failure).context("the store is unchanged");
        }
        _ => {}
    }
    let has_restarted = |client: &Client| {
        // Any error may be that of a daemon that is stopping.
        let status: StatusView =
            parse(&client.status().map_err(Failure::passing)?).map_err(Failure::lasting)?;
        if status.started == before.started {
            Err(Failure::passing("it has not stopped yet"))
        } else {
            Ok(())
        }
    };
    Client::persist(run_dir, Instant::now() + RESTART_PATIENCE, |_| {}, has_restarted)
        .context("the daemon has not come back from the restore")
}

/// Returns the daemon's status, or `None` if no daemon runs.
fn find_daemon(flags: &Backup) -> Result<Option<StatusView>> {
    match Client::connect(&flags.daemon.run_dir) {
        Err(failure) if failure.may_pass() => Ok(None),
        client => Ok(Some(parse(&client?.status()?)?)),
    }
}

/// Prefers the directory that a running daemon reports, since the flags may have changed since its start.
fn state_dir(flags: &Backup, daemon: Option<&StatusView>) -> PathBuf {
    match daemon {
        Some(status) => PathBuf::from(&status.state_dir),
        None => flags.store.state_dir.clone(),
    }
}
