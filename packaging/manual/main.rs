//! Writes the man pages, the shell completions and the flag reference from the flag definitions.
//!
//! It is a program of its own so that the daemon does not carry the generators.

mod reference;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use clap_complete::env::{Bash, EnvCompleter, Fish, Zsh};
use nodeplug::cli::{COMPLETION_VARIABLE, public_commands};

const OVERVIEW: &str = "\
The service is nodeplug.service, and its flags are in /etc/nodeplug/nodeplug.flags. The manual is in \
/usr/share/doc/nodeplug.

The exit status is 0 on success, 1 if the command failed and 2 if its flags are wrong.";

const SHARE_UNIT: &str =
    "nodeplug-share@NAME.service runs it with the flags in /etc/nodeplug/share/NAME.flags.";

/// zsh loads the script at the first Tab, and expects that to complete too.
const FIRST_ZSH_COMPLETION: &str = "_clap_dynamic_completer_nodeplug \"$@\"\n";

#[derive(Parser)]
enum Task {
    /// Write man/ and completions/ in DIR
    Pages { dir: PathBuf },
    /// Print docs/reference/flags.md
    Reference,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Reference => print!("{}", reference::write(&public_commands())),
        Task::Pages { dir } => {
            let (man, completions) = (dir.join("man"), dir.join("completions"));
            [&man, &completions].into_iter().try_for_each(fs::create_dir_all)?;
            let program = public_commands().after_long_help(OVERVIEW);
            clap_mangen::generate_to(
                program.mut_subcommand("share", |share| share.after_long_help(SHARE_UNIT)),
                man,
            )?;
            let shells: [(&dyn EnvCompleter, _, _); 3] = [
                (&Bash, "nodeplug.bash", ""),
                (&Zsh, "_nodeplug", FIRST_ZSH_COMPLETION),
                (&Fish, "nodeplug.fish", ""),
            ];
            for (shell, name, end) in shells {
                let mut script = Vec::new();
                shell.write_registration(
                    COMPLETION_VARIABLE,
                    "nodeplug",
                    "nodeplug",
                    "nodeplug",
                    &mut script,
                )?;
                fs::write(completions.join(name), [&script, end.as_bytes()].concat())?;
            }
        }
    }
    Ok(())
}
