//! Follows the guides in docs/guides/, as one reader on one machine, and runs their commands as they are written.

mod cluster;
mod page;
mod shown;

use std::fs;
use std::time::Instant;

use self::page::{Action, Step};
use crate::guest::Guest;
use crate::support::*;

const GUIDES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/guides");
/// Each guide comes after those that it builds on.
const ORDER: [&str; 8] = [
    "getting-started.md",
    "share-gpus.md",
    "cluster.md",
    "compose.md",
    "volumes.md",
    "dra.md",
    "hooks.md",
    "test-a-plugin.md",
];
const MAX_WORDS: usize = 700;
/// These commands only look. The test types faster than a reader, so it repeats them until they show what the guide does.
const LOOKS: [&str; 7] = [
    "docker info",
    "nodeplug get ",
    "nodeplug status",
    "nodeplug events",
    " logs ",
    "journalctl ",
    "kubectl get ",
];

#[test]
fn each_guide_is_short_and_has_a_place_in_the_test() {
    for file in fs::read_dir(GUIDES).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        assert!(ORDER.contains(&&*name), "add {name} to ORDER, so that its commands are run");
        let words = read(&name).split_whitespace().count();
        assert!(words <= MAX_WORDS, "{name} has {words} words; move some to the reference");
    }
}

#[test]
fn every_command_does_what_its_guide_shows() {
    let guides =
        ORDER.map(|name| (name, page::steps(&read(name)).unwrap_or_else(|error| panic!("{name}: {error}"))));
    let guest = Guest::for_engines();
    guest.copy(specimen().as_ref(), "/srv/specimen");
    guest.run(include_str!("../make-image.sh"));
    guest.run(include_str!("set-up.sh"));
    for (name, steps) in guides {
        let _cluster = (name == "cluster.md").then(|| cluster::start_for(&guest));
        for step in steps {
            follow(&guest, name, &step);
        }
    }
}

fn read(name: &str) -> String {
    fs::read_to_string(format!("{GUIDES}/{name}")).unwrap()
}

fn follow(guest: &Guest, guide: &str, Step { line, user, action }: &Step) {
    let (script, shown) = match action {
        Action::Save { name, text } => return guest.write(&format!("/home/{user}/{name}"), text),
        Action::Run { script, shown } => (script, shown),
    };
    if script.contains("nodeplug run") {
        // A job's devices are freed a moment after it ends, and the guides show which devices the next job gets.
        guest.awaits("! nodeplug get grants | grep ^run-");
    }
    let only_looks = !shown.is_empty() && LOOKS.iter().any(|look| script.contains(look));
    let deadline = Instant::now() + PATIENCE;
    loop {
        let run = in_new_login(guest, user, script);
        let ends_as_shown = (run.code == Some(0)) != shown::is_failure(shown);
        if ends_as_shown && (shown.is_empty() || shown::matches(shown, &run.stdout)) {
            return;
        }
        assert!(
            only_looks && Instant::now() < deadline,
            "{guide}:{line}: {script}\n--- the guide shows:\n{shown}--- it exited with {:?}, and printed:\n{}{}",
            run.code,
            run.stdout,
            run.stderr
        );
    }
}

/// A unit stands for the login, so the user's groups are read anew. Errors go to standard output, as on a terminal.
fn in_new_login(guest: &Guest, user: &str, script: &str) -> Run {
    guest.write("/srv/typed", &format!("exec 2>&1\n{script}\n"));
    guest.attempt(&format!(
        "systemd-run --quiet --pipe --wait --uid={user} --working-directory=/home/{user} \
         --property=RuntimeMaxSec=90s bash -e -o pipefail /srv/typed"
    ))
}
