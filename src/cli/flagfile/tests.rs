use std::fs;

use clap::CommandFactory;
use proptest::prelude::*;

use super::*;
use crate::base::testing::{gap, is_readable, mangled};
use crate::cli::Cli;

const FLAGS: [&str; 4] = ["--log-level=warn", "--trace", "--root-dir=/a b/c", "--node-labels=a=b,c=d"];

fn expanded(outer: &[u8], inner: &[u8]) -> Expansion {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("outer"), outer).unwrap();
    fs::write(dir.path().join("inner"), inner).unwrap();
    let file = format!("--flagfile={}/outer", dir.path().display());
    expand(&Cli::command(), ["nodeplug", "serve", &file].map(OsString::from).into())
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(300))]

    #[test]
    fn a_messy_file_gives_the_flags_of_a_clean_one_and_a_bad_line_its_number(
        lines in prop::collection::vec((prop::sample::select(&FLAGS[..]), gap(), "\u{feff}?( |# --trace=no)"), 0..6),
        end in "\n|\r\n|\r",
        included in 0..6usize,
    ) {
        let messy = |(flag, gap, filler): &(&str, String, String)| {
            format!("{filler}{end}{gap}{}{gap}{end}", flag.replacen('=', &format!("{gap}={gap}"), 1))
        };
        let (first, rest) = lines.split_at(included.min(lines.len()));
        let [inner, rest] = [first, rest].map(|lines| String::from_iter(lines.iter().map(messy)));
        let Expansion { arguments, errors, .. } =
            expanded(format!("--flagfile=inner{end}{rest}").as_bytes(), (inner + "oops").as_bytes());
        prop_assert_eq!(&arguments[2..], Vec::from_iter(lines.iter().map(|(flag, ..)| *flag)));
        let location = format!("inner:{}: \"oops\"", 2 * first.len() + 1);
        prop_assert!(errors.len() == 1 && errors[0].contains(&location), "{:?}", errors);
    }

    #[test]
    fn what_a_mangled_file_yields_the_parser_takes(
        text in mangled("--log-level=warn\n# note\n--grant=web,device=a/b=1\n--flagfile=inner\n--probe-period=5s\n"),
    ) {
        let Expansion { arguments, errors, .. } = expanded(&text, b"--trace");
        prop_assert!(errors.iter().all(|error| is_readable(error)));
        prop_assert!(Cli::command().try_get_matches_from(arguments).is_ok());
    }
}
