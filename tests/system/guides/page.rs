//! Reads what a guide asks its reader to do. Each fenced block must be one of these:
//!
//! - A file, if the text before it ends as in "Save this as `NAME`:".
//! - An `sh` block, which is one script.
//! - A `console` block, in which each command follows `$ ` or `USER$ `, and may be followed by its output.
//! - A block after the comment `<!-- Not run by the test: REASON -->`.

const READER: &str = "alice";
const USERS: [&str; 2] = [READER, "bob"];
const FENCES: [&str; 2] = ["```", "~~~"];

#[derive(Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    pub user: &'static str,
    pub action: Action,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Save { name: String, text: String },
    Run { script: String, shown: String },
}

pub fn steps(page: &str) -> Result<Vec<Step>, String> {
    let mut steps = Vec::new();
    let mut lines = (1..).zip(page.lines());
    let mut before = "";
    while let Some((line, text)) = lines.next() {
        let Some(language) = FENCES.iter().find_map(|fence| text.trim_start().strip_prefix(fence)) else {
            if !text.is_empty() {
                before = text;
            }
            continue;
        };
        let block = Vec::from_iter(lines.by_ref().take_while(|(_, text)| !FENCES.contains(&text.trim())));
        let text = String::from_iter(block.iter().map(|(_, text)| format!("{text}\n")));
        let step = |action| Step { line, user: READER, action };
        match (language, file_name(before)) {
            _ if is_excuse(before) => {}
            (_, Some(name)) => steps.push(step(Action::Save { name: name.to_owned(), text })),
            ("sh", _) => steps.push(step(Action::Run { script: text, shown: String::new() })),
            ("console", _) => steps.extend(commands(&block)?),
            _ => return Err(format!("the block at line {line} is neither run nor marked; see page.rs")),
        }
        before = "";
    }
    Ok(steps)
}

fn is_excuse(line: &str) -> bool {
    let reason = line.strip_prefix("<!-- Not run by the test:").and_then(|rest| rest.strip_suffix("-->"));
    reason.is_some_and(|reason| !reason.trim().is_empty())
}

fn file_name(line: &str) -> Option<&str> {
    Some(line.strip_suffix("`:")?.rsplit_once(" as `")?.1)
}

fn commands(block: &[(usize, &str)]) -> Result<Vec<Step>, String> {
    let mut steps = Vec::new();
    for &(line, text) in block {
        if let Some((user, command)) = prompted(text) {
            let action = Action::Run { script: command.to_owned(), shown: String::new() };
            steps.push(Step { line, user, action });
            continue;
        }
        let Some(Step { action: Action::Run { script, shown }, .. }) = steps.last_mut() else {
            return Err(format!("line {line} is output, with no command before it"));
        };
        if script.ends_with('\\') {
            *script += &format!("\n{text}");
        } else {
            *shown += &format!("{text}\n");
        }
    }
    Ok(steps)
}

/// Returns who types the line, and the command, if the line begins with a prompt.
fn prompted(line: &str) -> Option<(&'static str, &str)> {
    let (prompt, command) = line.split_once("$ ")?;
    let user = if prompt.is_empty() { READER } else { USERS.into_iter().find(|user| *user == prompt)? };
    Some((user, command))
}

#[test]
fn a_block_that_is_neither_run_nor_marked_is_an_error() {
    const EXCUSE: &str = "<!-- Not run by the test: it needs a GPU. -->";
    let cases = [
        ("```sh\ntrue\n```", Some(1)),
        ("```console\n$ echo \\\n  a\na\nbob$ true\n```", Some(2)),
        ("Save this as `a.yaml`:\n\n```yaml\na: b\n```", Some(1)),
        (&format!("{EXCUSE}\n```sh\ntrue\n```"), Some(0)),
        (&format!("{EXCUSE}\n```sh\ntrue\n```\n```text\ntrue\n```"), None),
        ("<!-- Not run by the test: -->\n```text\ntrue\n```", None),
        ("```yaml\na: b\n```", None),
        ("- A step:\n  ~~~bash\n  true\n  ~~~", None),
        ("```console\n# true\n```", None),
    ];
    for (page, count) in cases {
        assert_eq!(steps(page).ok().map(|steps| steps.len()), count, "{page}");
    }
}
