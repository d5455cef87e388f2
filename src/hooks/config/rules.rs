//! The limits on a configuration, and the rules that concern more than one binding.

use std::collections::BTreeSet;

use strum::VariantNames;

use super::{Binding, EVERY_TYPE, RELEASED, REQUESTED, Settings, Trigger};
use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};
use crate::telemetry::events::Event;

pub const MAX_BINDINGS: usize = 256;
pub const MAX_NAME_BYTES: usize = 256;
const MAX_BURST: u32 = 1_000_000;

pub fn check(bindings: &[Binding], settings: &Settings) -> Result<(), Invalid> {
    if bindings.is_empty() {
        return Err(Invalid("it has no binding; add one, such as onStartup, schedule or kubernetes".into()));
    }
    if bindings.len() > MAX_BINDINGS {
        return Err(Invalid(format!("it has more than {MAX_BINDINGS} bindings; split the hook")));
    }
    if settings.burst > MAX_BURST {
        return Err(Invalid(format!("settings.executionBurst is above {MAX_BURST}; lower it")));
    }
    for binding in bindings {
        let Binding { name, queue, .. } = binding;
        if [name, queue, binding.group.as_deref().unwrap_or_default()]
            .iter()
            .any(|it| it.len() > MAX_NAME_BYTES)
        {
            return Err(Invalid(format!(
                "a binding, queue or group has a name of over {MAX_NAME_BYTES} bytes; shorten it"
            )));
        }
        check_events(binding, bindings)
            .map_err(|error| Invalid(format!("the nodeplug binding {name:?} {error}")))?;
        let namesakes = bindings.iter().filter(|other| (other.kind(), &other.name) == (binding.kind(), name));
        if matches!(binding.trigger, Trigger::Admission(_)) && namesakes.count() > 1 {
            return Err(Invalid(format!("two {} bindings are named {name}; rename one", binding.kind())));
        }
    }
    Ok(())
}

fn check_events(binding: &Binding, all: &[Binding]) -> Result<(), Invalid> {
    let Trigger::Events { types, blocking, .. } = &binding.trigger else { return Ok(()) };
    // Hooks cannot bind to `EventsMissed`, which only tells a client of a gap in its own stream.
    let known = || Event::VARIANTS.iter().copied().filter(|name| *name != "EventsMissed");
    if let Some(unknown) = types.iter().find(|it| *it != EVERY_TYPE && !known().any(|name| name == *it)) {
        let unknown = clipped(unknown);
        return Err(match nearest(&unknown, known()) {
            Some(name) => Invalid(format!("has the unknown event {unknown:?}; did you mean {name}?")),
            None => Invalid(format!(
                "has the unknown event {unknown:?}; use {}",
                known().collect::<Vec<_>>().join(", ")
            )),
        });
    }
    let namesakes = all.iter().filter(|other| other.is_blocking() && other.name == binding.name);
    match blocking {
        true if !binding.takes(RELEASED) && !binding.takes(REQUESTED) => Err(Invalid(format!(
            "is blocking, which only {RELEASED} and {REQUESTED} can be; add one to events"
        ))),
        true if binding.allow_failure => {
            Err(Invalid("has both blocking and allowFailure; remove one".into()))
        }
        // A grant's record identifies the bindings that it waits for by their names.
        true if namesakes.count() > 1 => {
            Err(Invalid("shares its name with another blocking one; rename it".into()))
        }
        _ => Ok(()),
    }
}

/// Adds the snapshots of each binding's group to those that it names.
pub fn gather_snapshots(bindings: &mut [Binding]) -> Result<(), Invalid> {
    let watches = bindings.iter().filter(|binding| binding.watched().is_some());
    let watches: Vec<_> = watches.map(|binding| (binding.name.clone(), binding.group.clone())).collect();
    let is_unique = |name: &String| watches.iter().filter(|(other, _)| other == name).count() == 1;
    for Binding { snapshots, group, .. } in bindings {
        if let Some(name) = snapshots.iter().find(|name| !is_unique(name)) {
            return Err(Invalid(format!(
                "includeSnapshotsFrom has {:?}; name exactly one kubernetes binding",
                clipped(name)
            )));
        }
        let in_group = watches.iter().filter(|(_, other)| group.is_some() && other == group);
        let all: BTreeSet<_> = snapshots.drain(..).chain(in_group.map(|(name, _)| name.clone())).collect();
        if let Some(name) = all.iter().find(|name| !is_unique(name)) {
            return Err(Invalid(format!(
                "a group has the snapshot {name:?}, and several bindings have that name; rename them"
            )));
        }
        snapshots.extend(all);
    }
    Ok(())
}
