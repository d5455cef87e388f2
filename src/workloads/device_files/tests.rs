//! Which holdings conflict.

use super::holdings::Holdings;
use super::*;

/// Reads `RESOURCE IDS FILES`. A file is its name, with `=N` for its number unless that is its first letter.
/// The file `f` is `/dev/fuse`, and `m` is another `misc` device.
fn holding(text: &str) -> Holding {
    let [resource, ids, files] = text.split(' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
    let file = |file: &str| {
        let (name, device) = file.split_once('=').unwrap_or((file, file));
        let (major, minor) = match device {
            "f" => (10, 229),
            "m" => (10, 60),
            _ => (200, device.as_bytes()[0].into()),
        };
        let number = DeviceNumber { is_block: false, major, minor };
        DeviceFile { path: format!("/dev/x/{name}").into(), number, may_write: true }
    };
    Holding {
        giver: Giver::Resource(resource.to_owned()),
        ids: Arc::new(ids.split(',').map(str::to_owned).collect()),
        files: files.split(',').map(file).collect(),
        cdi_kinds: BTreeSet::new(),
    }
}

#[test]
fn a_file_for_one_holder_gets_no_second() {
    // The IDs that both resources list, what is held, what is wanted, and the file that is in the way.
    let cases: [(&str, &[&str], &str, Option<&str>); 18] = [
        ("ab", &["r a p"], "r b q", None),
        ("ab", &["r a p"], "s a p", Some("p")),
        ("ab", &["r a p"], "s a link=p", Some("link")),
        ("ab", &["r a p"], "r b link=p", Some("link")),
        // Replicas with any names.
        ("ab", &["r a p"], "r b p", None),
        ("abc", &["r a p", "r b p"], "s a::1 p", None),
        ("ab", &["r a f"], "s a f", None),
        ("a", &["r a f"], "s a f", Some("f")),
        ("ab", &["r a m"], "s a m", Some("m")),
        ("ab", &["r a::0 p"], "s a::1 p", None),
        ("ab", &["r a::0 p"], "s a p", Some("p")),
        ("ab", &["r a p"], "s a::1 p", Some("p")),
        // The holder's ID is no longer listed, and another leads to its file.
        ("b", &["r a p"], "r b p", Some("p")),
        // Control files.
        ("ab", &["r a k,p"], "s a k,q", None),
        ("b", &["r a k,p"], "r b k,q", None),
        ("ab", &["r a k,p"], "s a::1 k", None),
        ("abc", &["r a k,p", "r b k,q"], "s a l,p", Some("p")),
        ("ab", &["r a,b p,q"], "s a,b q,t", Some("q")),
    ];
    for (listed, held, wanted, want) in cases {
        let mut holdings = Holdings::default();
        for resource in ["r", "s"] {
            holdings.note_resource(resource.to_owned(), Some(Resource::of_letters(listed)));
        }
        for (id, held) in (1..).zip(held.iter().copied().map(holding)) {
            holdings.learn(&held);
            holdings.insert(GrantFiles { id, name: "first".to_owned(), holdings: vec![held] });
        }
        let second = holding(wanted);
        holdings.learn(&second);
        let got = holdings.conflict(9, &second).map(|conflict| conflict.to_string());
        let want = want
            .map(|file| format!("/dev/x/{file} is held by the grant first, which has it as a device of r"));
        assert_eq!(got, want, "{wanted} after {held:?}");

        for id in 1..9 {
            holdings.remove(id);
        }
        assert!(holdings.conflict(9, &second).is_none() && holdings.held_numbers().count() == 0);
    }
}
