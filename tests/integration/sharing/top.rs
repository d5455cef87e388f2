//! `top`, in a pipe and in a terminal.

use std::io::{Read, Write};

use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::*;

#[test]
fn a_pipe_gets_one_screen_with_everything() {
    let (host, _plugin) = Host::with_gpus(&[], &["a", "b", "c\x1b[2J"]);
    let user = host.json(&["acquire", "train", &gpus(1), "--time=2h"])["user"].as_str().unwrap().to_owned();
    host.text(&["cordon", GPU, "b", "--reason=fan"]);
    let _waiting = enqueue(&host, "next", &[&gpus(2)]);
    let screen = host.text(&["top"]);
    assert_mentions(
        &screen,
        &["1 held, 1 free, 1 unavailable  1 waiting", "cordoned: fan", "in 1h59m", "-24h"],
    );
    let row = words(&screen).into_iter().find(|row| row.first() == Some(&"a")).unwrap();
    assert_eq!([row[1], row[2], row[4]], ["train", &user, "1h59m"]);
    assert!(row[5].starts_with("....") && row[5].ends_with(&user[..1]), "{screen}");
    assert!(!screen.contains('\x1b'));
}

#[test]
fn a_strip_that_is_too_long_for_its_resources_row_gets_rows_of_its_own() {
    let ids = Vec::from_iter((0..200).map(|number| format!("gpu{number}")));
    let (host, _plugin) = Host::with_gpus(&[], &Vec::from_iter(ids.iter().map(String::as_str)));
    host.text(&["cordon", GPU, "gpu2"]);
    let screen = host.text(&["top"]);
    let strip: String = screen.lines().filter(|line| line.starts_with("..")).collect();
    assert_eq!(strip, format!("..!{}", ".".repeat(197)), "{screen}");
}

#[test]
fn a_terminal_follows_changes_scrolls_and_is_given_back() {
    let ids = Vec::from_iter((0..64).map(|number| format!("gpu{number}")));
    let (host, _plugin) = Host::with_gpus(&[], &Vec::from_iter(ids.iter().map(String::as_str)));
    let terminal = Terminal::new();
    let mut screen = &terminal.screen;
    tcsetwinsize(screen, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let open = || terminal.open();
    // In a session of its own, it cannot reach the terminal in which the tests run.
    let mut top = command("setsid", &["--wait", PROGRAM, &host.flagfile, "top"]);
    let mut top = Process::logging_to(open(), top.stdin(open()).stdout(open()));
    rustix::io::ioctl_fionbio(screen, true).unwrap();
    let shows = |text: &str| {
        let mut seen = Vec::new();
        let read = || {
            let _ = (&terminal.screen).read_to_end(&mut seen);
            String::from_utf8_lossy(&seen).into_owned()
        };
        eventually(read, |seen| seen.contains(text))
    };

    let first = shows("devices above");
    assert!(first.contains("gpu2 ") && !first.contains("gpu63"), "{first}");
    host.acquire("newcomer", 1);
    shows("newcomer");
    screen.write_all(b"G").unwrap();
    shows("gpu63");
    screen.write_all(b"q").unwrap();
    shows("\x1b[?1049l");
    assert_eq!(top.exit_code(), Some(0));
    assert!(tcgetattr(open()).unwrap().local_modes.contains(LocalModes::ECHO));
}
