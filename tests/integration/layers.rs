//! Holds `src/` to the rules in docs/architecture.md.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use walkdir::WalkDir;

#[test]
fn a_module_uses_only_the_rows_below_its_own() {
    let table =
        include_str!("../../docs/architecture.md").split("\n## ").find(|part| part.starts_with("Modules"));
    let cells = table.unwrap().lines().filter_map(|line| line.strip_prefix("| `")?.split("` |").next());
    let rows: HashMap<_, _> =
        cells.enumerate().flat_map(|(row, cell)| cell.split("`, `").map(move |it| (it, row))).collect();

    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in
        WalkDir::new(&src).into_iter().map(|entry| entry.unwrap().into_path()).filter(|it| it.is_file())
    {
        let module =
            file.strip_prefix(&src).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main"].contains(&module) {
            continue;
        }
        for path in fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
            let used = path.strip_prefix('{').map_or_else(
                || path.split(|c: char| !c.is_ascii_alphabetic() && c != '_').take(1).collect::<Vec<_>>(),
                |list| list.split('}').next().unwrap().split(',').map(str::trim).collect(),
            );
            for used in used.into_iter().filter(|used| *used != module) {
                assert!(
                    rows.contains_key(module) && rows.get(used) > rows.get(module),
                    "{file:?} uses {used}"
                );
            }
        }
    }
}

#[test]
fn a_core_has_no_io_clock_channel_or_grpc_type() {
    let forbidden = [
        "crossbeam",
        "Sender",
        "Receiver",
        "tell(",
        "Pool",
        "Cancel>",
        "Cancel,",
        "Instant::now",
        "Now::read",
        "Timestamp::now",
        ".elapsed()",
        "fs::",
        "io::",
        "rustix",
        "log::warn",
        "log::info",
        "log::debug",
        "Status",
        "Code::",
        "Connection",
    ];
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for core in [
        "grants/core",
        "hooks/core",
        "install/core",
        "kube/server/core",
        "storage/binder/core",
        "plugins/registration/core",
        "volume_driver/core.rs",
    ] {
        for file in WalkDir::new(src.join(core)).into_iter().map(|entry| entry.unwrap().into_path()) {
            if file.is_dir() || file.strip_prefix(&src).unwrap().to_str().unwrap().contains("tests") {
                continue;
            }
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.split("\nmod tests {").next().unwrap().lines();
            for line in lines.filter(|line| !line.trim_start().starts_with("//") && !line.contains("json!")) {
                assert!(!forbidden.iter().any(|word| line.contains(word)), "{file:?} has: {line}");
            }
        }
    }
}
