//! The flag reference, in Markdown.

use clap::{Arg, Command};
use nodeplug::cli::LIVE_FLAGS;

const INTRODUCTION: &str = "\
<!-- Generated from the flag definitions by `packaging/dev docs`. -->
# Flags

[Configuration](configuration.md) has the flag file's format. TIME is written like `500ms`,
`10s` or `2m`. `validate` takes the flags of `serve`.
";

pub fn write(program: &Command) -> String {
    let mut page = INTRODUCTION.to_owned();
    page += &section("Every command", program);
    for command in program.get_subcommands().filter(|command| command.get_name() != "validate") {
        page += &section(&format!("`nodeplug {}`", command.get_name()), command);
    }
    page
}

fn section(title: &str, command: &Command) -> String {
    let about = command.get_about().filter(|_| !command.has_subcommands());
    let about = about.map(|about| format!("{about}.\n\n")).unwrap_or_default();
    let mut text = format!("\n## {title}\n\n{about}{}", table(command, None));
    let mut headings = Vec::new();
    for heading in command.get_arguments().filter_map(Arg::get_help_heading) {
        if !headings.contains(&heading) {
            headings.push(heading);
            text += &format!("\n### {heading}\n\n{}", table(command, Some(heading)));
        }
    }
    text
}

/// The flags under one heading of the help, in the help's order.
fn table(command: &Command, heading: Option<&str>) -> String {
    let is_for_daemon = command.get_name() == "serve";
    let mut flags: Vec<_> =
        command.get_arguments().filter(|flag| flag.get_help_heading() == heading).collect();
    if is_for_daemon {
        flags.sort_by_key(|flag| flag.get_display_order());
    }
    let rows: String = flags.into_iter().map(|flag| row(flag, is_for_daemon)).collect();
    format!("| Flag | Default | Meaning |\n|---|---|---|\n{rows}")
}

fn row(flag: &Arg, is_for_daemon: bool) -> String {
    let value = flag.get_value_names().unwrap_or_default().join(" ");
    let name = flag.get_long().map(|long| format!("--{long}"));
    let is_live = is_for_daemon && name.as_deref().is_some_and(|name| LIVE_FLAGS.contains(&name));
    let takes_value = flag.get_action().takes_values();
    let usage = match name {
        Some(name) if takes_value => format!("{name}={value}"),
        name => name.unwrap_or(value),
    };
    let short = flag.get_short().map(|short| format!("`-{short}`, ")).unwrap_or_default();
    let defaults: Vec<_> = flag.get_default_values().iter().map(|it| format!("`{}`", it.display())).collect();
    let choices: Vec<_> = flag.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
    let sentences = [
        flag.get_help().map(|help| help.to_string().replace('*', "\\*")),
        (takes_value && !choices.is_empty()).then(|| format!("One of {}", choices.join(", "))),
        is_live.then(|| "A reload applies it".to_owned()),
    ];
    let meaning: Vec<_> = sentences.into_iter().flatten().map(|sentence| sentence + ".").collect();
    format!("| {short}`{usage}` | {} | {} |\n", defaults.join(", "), meaning.join(" "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_committed_reference_is_current() {
        let current = super::write(&crate::public_commands());
        assert!(include_str!("../../docs/reference/flags.md") == current, "run `packaging/dev docs`");
    }
}
