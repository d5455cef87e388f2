//! The tables of hooks.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use super::{Width, brief, first_few, table};
use crate::base::text::printable;
use crate::base::timestamp::Timestamp;
use crate::views::{BindingView, HookState, HookView, RunView};

const HEADING: [&str; 8] =
    ["NAME", "STATE", "BINDINGS", "QUEUE", "WAITING", "LAST RESULT", "NEXT RUN", "PATH"];
/// How many of the first columns can be filled without a daemon.
const CONFIGURED_COLUMNS: usize = 4;

/// What is wrong with a hook goes below the table.
pub fn hooks(out: &mut impl Write, hooks: &[HookView], width: Width) -> io::Result<()> {
    width.table(out, HEADING, 1, hooks.iter().map(|hook| row(hook, width)))?;
    for hook in hooks {
        let last_error = hook.last_run.as_ref().and_then(|run| run.error.as_ref());
        let remarks: Vec<_> = hook.error.as_ref().or(last_error).into_iter().chain(&hook.warning).collect();
        if !remarks.is_empty() {
            writeln!(out, "\n{}:", printable(&hook.name))?;
            for remark in &remarks {
                writeln!(out, "  {}", printable(remark))?;
            }
        }
    }
    Ok(())
}

pub fn checked_hooks(out: &mut impl Write, hooks: &[HookView]) -> io::Result<()> {
    let rows =
        [HEADING.map(String::from)].into_iter().chain(hooks.iter().map(|hook| row(hook, Width::Usual)));
    table(out, rows.map(|row| row.into_iter().take(CONFIGURED_COLUMNS)))
}

pub fn hook_details(out: &mut impl Write, chosen: &[HookView]) -> io::Result<()> {
    hooks(out, chosen, Width::Usual)?;
    for hook in chosen {
        let dropped = format!("{} tasks, {} lines of output", hook.dropped.tasks, hook.dropped.lines);
        let facts = [("path:", hook.path.clone()), ("dropped:", dropped)];
        let facts =
            facts.into_iter().chain(hook.last_run.as_ref().map(|run| ("last run:", describe_run(run))));
        writeln!(out)?;
        table(out, facts.map(|(label, value)| [label.to_owned(), value]))?;
        if hook.bindings.is_empty() {
            continue;
        }
        let rows = hook.bindings.iter().map(|binding| {
            let options =
                [binding.blocking.then_some("blocking"), binding.allow_failure.then_some("allowFailure")];
            [
                binding.name.clone(),
                binding.binding_type.clone(),
                match (binding.order, binding.objects) {
                    (Some(order), _) => format!("order {order}"),
                    (_, Some(count)) => {
                        format!("{} ({count}): {}", triggers(binding).concat(), binding.events.join(", "))
                    }
                    _ => triggers(binding).join(", "),
                },
                binding.queue.clone(),
                first_few(options.into_iter().flatten().map(String::from)),
                when(binding.next_run),
                binding.jq_filter.clone().unwrap_or_default(),
            ]
        });
        let heading = ["BINDING", "TYPE", "WHEN", "QUEUE", "OPTIONS", "NEXT RUN", "FILTER"].map(String::from);
        writeln!(out)?;
        table(out, [heading].into_iter().chain(rows))?;
    }
    Ok(())
}

fn row(hook: &HookView, width: Width) -> [String; 8] {
    let queues: BTreeSet<_> = hook.bindings.iter().map(|binding| binding.queue.clone()).collect();
    let bindings = hook.bindings.iter().flat_map(|binding| {
        let is_blocking =
            |trigger: &str| binding.blocking && matches!(trigger, "GrantReleased" | "GrantRequested" | "*");
        triggers(binding)
            .into_iter()
            .map(move |trigger| if is_blocking(&trigger) { trigger + " (blocking)" } else { trigger })
    });
    let last = hook.last_run.as_ref().map(|run| format!("{:?} {} ago", run.result, brief(run.started.age())));
    [
        hook.name.clone(),
        match hook.running_since.filter(|_| hook.state == HookState::Running) {
            Some(since) => format!("Running for {}", brief(since.age())),
            None => format!("{:?}", hook.state),
        },
        width.list(bindings),
        width.list(queues.into_iter().filter(|queue| !queue.is_empty())),
        hook.queued.to_string(),
        last.unwrap_or_default(),
        when(hook.next_run),
        hook.path.clone(),
    ]
}

fn triggers(binding: &BindingView) -> Vec<String> {
    match binding.crontab.as_ref().or(binding.kind.as_ref()).or(binding.crd_name.as_ref()) {
        Some(subject) => vec![subject.clone()],
        None if binding.events.is_empty() => vec![binding.binding_type.clone()],
        None => binding.events.clone(),
    }
}

fn when(time: Option<Timestamp>) -> String {
    time.map(|time| format!("in {}", brief(time.remaining()))).unwrap_or_default()
}

fn describe_run(run: &RunView) -> String {
    let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let usage = run.user_cpu_seconds.zip(run.system_cpu_seconds).zip(run.max_rss_bytes).map(
        |((user, system), bytes)| {
            format!(", with {:.1?} of CPU and at most {} MiB", time(user + system), bytes.div_ceil(1 << 20))
        },
    );
    format!("{} at {} for {:.1?}{}", run.binding, run.started, time(run.seconds), usage.unwrap_or_default())
}
