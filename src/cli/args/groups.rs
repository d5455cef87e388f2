//! The order and the headings under which the help and the flag reference show the daemon's flags.

use clap::Arg;

/// The flags that most machines need. They come first, in this order.
const MAIN: [&str; 12] = [
    "control-group",
    "grant",
    "limit",
    "kubeconfig",
    "node-name",
    "metrics-address",
    "log-level",
    "trace",
    "hooks-dir",
    "root-dir",
    "state-dir",
    "run-dir",
];

/// The flags whose value is one of these are deadlines, periods and limits.
const TUNING_VALUES: [&str; 2] = ["TIME", "N"];

/// Gives a flag of `serve` its heading. clap shows the headings in the order of their first flags.
pub fn with_heading(flag: Arg) -> Arg {
    let name = flag.get_long().unwrap_or_default();
    if let Some(position) = MAIN.iter().position(|main| *main == name) {
        return flag.display_order(position);
    }
    let value = flag.get_value_names().and_then(<[_]>::first);
    let heading = if value.is_some_and(|value| TUNING_VALUES.contains(&value.as_str()))
        || name == "reconcile-on-event"
    {
        "Tuning"
    } else if name.starts_with("webhook-") {
        "Webhooks"
    } else {
        "Less common"
    };
    flag.help_heading(heading)
}
