//! Checks that each relative link in the manual leads to a file, and each anchor to a heading.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use regex::Regex;
use walkdir::WalkDir;

#[test]
fn every_relative_link_resolves() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pages = vec![root.join("README.md"), root.join("CHANGELOG.md")];
    let files = WalkDir::new(root.join("docs")).into_iter().map(|file| file.unwrap().into_path());
    pages.extend(files.filter(|file| file.extension().is_some_and(|extension| extension == "md")));
    let broken = Vec::from_iter(pages.iter().flat_map(|page| broken_links(page)));
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("b.md"), "# Why `run`, and -f?\n## Twice\n## Twice\n```sh\n# Comment\n```\n")
        .unwrap();
    let page = dir.path().join("a.md");
    let good =
        "# Top\n[a](#top) [b](b.md#why-run-and--f) [c](b.md#twice-1) [d](https://example.com/e) `[f](code)`";
    let bad = ["c.md", "#absent", "b.md#comment", "b.md#twice-2", "picture.svg"];
    fs::write(&page, format!("{good}\n{}", bad.map(|target| format!("[`link`]({target})")).join(" ")))
        .unwrap();
    assert_eq!(broken_links(&page), bad.map(|target| format!("{}:3: {target}", page.display())));
}

fn broken_links(page: &Path) -> Vec<String> {
    let code = Regex::new("`[^`\n]*`").unwrap();
    let link = Regex::new(r"\]\(([^) ]+)").unwrap();
    let mut broken = Vec::new();
    for (number, line) in prose(page) {
        for found in link.captures_iter(&code.replace_all(&line, "")) {
            let target = &found[1];
            if !target.contains("://") && !resolves(page, target) {
                broken.push(format!("{}:{number}: {target}", page.display()));
            }
        }
    }
    broken
}

fn resolves(page: &Path, target: &str) -> bool {
    let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
    let file = if path.is_empty() { page.to_owned() } else { page.with_file_name(path) };
    file.exists() && (anchor.is_empty() || anchors(&file).contains(anchor))
}

/// Makes them as GitHub does, which gives a number to each repeat of a heading.
fn anchors(page: &Path) -> HashSet<String> {
    let mut counts = HashMap::new();
    let mut anchors = HashSet::new();
    for (_, heading) in prose(page).iter().filter(|(_, line)| line.starts_with('#')) {
        let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        anchor.retain(|it| it.is_alphanumeric() || it == '-' || it == '_');
        let count = counts.entry(anchor.clone()).or_insert(0);
        anchors.insert(if *count == 0 { anchor } else { format!("{anchor}-{count}") });
        *count += 1;
    }
    anchors
}

/// Returns the lines outside fenced blocks, with their numbers.
fn prose(page: &Path) -> Vec<(usize, String)> {
    let mut is_fenced = false;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(fs::read_to_string(page).unwrap().lines()) {
        if line.trim_start().starts_with("```") {
            is_fenced = !is_fenced;
        } else if !is_fenced {
            lines.push((number, line.to_owned()));
        }
    }
    lines
}
