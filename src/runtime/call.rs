//! Reads as much of a runtime's command line as we need. The line itself is passed on unchanged, and may have flags
//! of any version of runc or crun, so a parser that must know them all would not do.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The flags that are followed by a value: first those before the command, and then those of `create` and `run`.
const FLAGS_WITH_A_VALUE: [&str; 15] = [
    "cgroup-manager",
    "criu",
    "log",
    "log-format",
    "log-level",
    "root",
    "rootless",
    "b",
    "bundle",
    "config",
    "console-socket",
    "f",
    "pid-file",
    "pidfd-socket",
    "preserve-fds",
];
const COMMANDS_WITH_A_BUNDLE: [&str; 3] = ["create", "run", "restore"];

#[derive(Debug, Default, PartialEq)]
pub struct Call<'a> {
    /// The whole line, and its part before the command.
    pub arguments: &'a [OsString],
    pub global_flags: &'a [OsString],
    pub command: &'a OsStr,
    /// Where the runtime keeps its containers.
    pub root: Option<&'a Path>,
    pub log: Option<&'a Path>,
    /// It is set only for a command that makes a container.
    pub bundle: Option<&'a Path>,
    pub pid_file: Option<&'a Path>,
    /// The words after the command that are no flags. One of them is the container's ID.
    pub operands: Vec<&'a OsStr>,
}

impl<'a> Call<'a> {
    pub fn read(arguments: &'a [OsString]) -> Self {
        let mut call = Self { arguments, ..Self::default() };
        let mut bundle = None;
        let mut words = arguments.iter().map(OsString::as_os_str);
        while let Some(word) = words.next() {
            let Some((name, attached)) = split_flag(word) else {
                if call.command.is_empty() {
                    call.command = word;
                    call.global_flags = &arguments[..arguments.len() - words.len() - 1];
                } else {
                    call.operands.push(word);
                }
                continue;
            };
            // For `delete`, `-f` stands for `--force`.
            let takes_value = FLAGS_WITH_A_VALUE.iter().any(|known| name == *known)
                && (call.command.is_empty() || call.makes_container());
            let value = attached.or_else(|| if takes_value { words.next() } else { None }).map(Path::new);
            match name.as_bytes() {
                b"root" if call.command.is_empty() => call.root = value,
                b"log" if call.command.is_empty() => call.log = value,
                b"b" | b"bundle" => bundle = value,
                b"pid-file" => call.pid_file = value,
                _ => {}
            }
        }
        call.bundle = call.makes_container().then(|| bundle.unwrap_or(Path::new(".")));
        call
    }

    fn makes_container(&self) -> bool {
        COMMANDS_WITH_A_BUNDLE.iter().any(|command| self.command == *command)
    }
}

/// Returns a flag's name, and its value if that is attached with `=`.
fn split_flag(word: &OsStr) -> Option<(&OsStr, Option<&OsStr>)> {
    let flag = word.as_bytes().strip_prefix(b"-")?;
    let mut parts =
        flag.strip_prefix(b"-").unwrap_or(flag).splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    Some((parts.next()?, parts.next()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_calls_of_containerd_and_podman() {
        // The columns are the command, the root, the log, the bundle and the last operand.
        let cases = [
            (
                "--root /r --log /l --log-format json --systemd-cgroup create --bundle /b --pid-file /p id",
                "create /r /l /b id",
            ),
            (
                "--log-format=json --log=/l create --bundle=/b --no-pivot --preserve-fds 2 --console-socket /s id",
                "create - /l /b id",
            ),
            ("--cgroup-manager disabled run -b /b -d id", "run - - /b id"),
            ("create id --bundle /b", "create - - /b id"),
            ("create id", "create - - . id"),
            ("--root create delete -f id", "delete create - - id"),
            ("--log /l restore --image-path /i --bundle /b id", "restore - /l /b id"),
            ("exec id program --bundle /b --log create", "exec - - - create"),
            ("--version", " - - - -"),
            ("--root", " - - - -"),
        ];
        for (line, want) in cases {
            let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
            let Call { command, root, log, bundle, operands, .. } = Call::read(&arguments);
            let parts = [Some(Path::new(command)), root, log, bundle, operands.last().map(Path::new)];
            assert_eq!(
                parts.map(|part| part.map_or("-", |part| part.to_str().unwrap())).join(" "),
                want,
                "{line}"
            );
        }
    }

    /// This program cannot use the library's helpers for tests.
    fn seeded() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::with_cases(1000)
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_order_and_the_spelling_of_flags_change_nothing(
            flags in Just(vec!["--bundle=/b", "--pid-file=/p", "--no-pivot", "--preserve-fds=2", "id"]).prop_shuffle(),
            dashes in "--?", separator in "[= ]", root in "create|-b|/r",
        ) {
            let line = format!("--root={root} --debug create {}", flags.join(" ")).replace("--", &dashes).replace('=', &separator);
            let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
            let call = Call::read(&arguments);
            prop_assert_eq!([call.root, call.bundle, call.pid_file], [&root, "/b", "/p"].map(|path| Some(Path::new(path))));
            prop_assert_eq!(call.operands, ["id"]);
        }

        #[test]
        fn the_command_of_any_line_follows_its_global_flags(words in prop::collection::vec("-{0,3}(root|b|create|)(=a?)?", 0..6)) {
            let arguments: Vec<_> = words.iter().map(OsString::from).collect();
            let call = Call::read(&arguments);
            prop_assert!(call.command.is_empty() || arguments[call.global_flags.len()] == call.command);
        }
    }
}
