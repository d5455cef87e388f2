//! The verdicts as text, JSON or JUnit XML.

use std::io::{self, Write};

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};
use serde::Serialize;
use serde_json::json;

use super::admission::Arrival;
use super::rules::{Verdict, Verdicts};
use crate::base::text::{clipped, printable, printable_json};

const FIX_FOR_SKIPPED: &str = "mend what keeps it from being checked";

/// One rule's verdict on one plugin, or on the command.
#[derive(Serialize)]
struct Item {
    name: &'static str,
    plugin: Option<Plugin>,
    verdict: Verdict,
    reason: String,
    fix: Option<&'static str>,
}

#[derive(Clone, PartialEq, Serialize)]
struct Plugin {
    name: String,
    #[serde(rename = "type")]
    plugin_type: String,
    socket: String,
}

pub struct Report(Vec<Item>);

impl Report {
    pub(super) fn new<'a>(
        command: &Verdicts,
        plugins: impl Iterator<Item = &'a Arrival>,
        strict: bool,
    ) -> Self {
        let mut items = Vec::new();
        let mut add = |plugin: Option<Plugin>, verdicts: &Verdicts| {
            items.extend(verdicts.iter().map(|(rule, verdict, reason)| {
                let (verdict, reason, fix) = match verdict {
                    Verdict::Pass => (verdict, reason.to_owned(), None),
                    Verdict::Fail => (verdict, reason.to_owned(), Some(rule.fix())),
                    Verdict::Skip if strict => {
                        (Verdict::Fail, format!("not checked: {reason}"), Some(FIX_FOR_SKIPPED))
                    }
                    Verdict::Skip => (verdict, reason.to_owned(), None),
                };
                Item { name: rule.name(), plugin: plugin.clone(), verdict, reason, fix }
            }));
        };
        add(None, command);
        // The plugins are sorted, so that two reports can be compared.
        let mut plugins: Vec<_> = plugins.collect();
        plugins.sort_by_key(|plugin| (&plugin.identity.plugin_type, &plugin.identity.name, &plugin.socket));
        for Arrival { identity, socket, verdicts, .. } in plugins {
            let [name, plugin_type, socket] =
                [&*identity.name, &identity.plugin_type, &socket.to_string_lossy()].map(clipped);
            add(Some(Plugin { name, plugin_type, socket }), verdicts);
        }
        Self(items)
    }

    pub fn failures(&self) -> usize {
        count(&self.0, Verdict::Fail)
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        let report = json!({ "passed": self.failures() == 0, "items": self.0 });
        writeln!(out, "{}", printable_json(&format!("{report:#}")))
    }

    pub fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        let width = self.0.iter().map(|item| item.name.len()).max().unwrap_or_default();
        for (title, items) in self.sections() {
            writeln!(out, "{title}")?;
            for Item { name, verdict, reason, fix, .. } in items {
                let verdict = if *verdict == Verdict::Fail { "FAIL" } else { verdict.into() };
                writeln!(out, "  {verdict}  {name:width$}  {}", printable(reason))?;
                if let Some(fix) = fix {
                    writeln!(out, "        {:width$}  fix: {fix}", "")?;
                }
            }
            writeln!(out)?;
        }
        let passed = count(&self.0, Verdict::Pass);
        let failed = count(&self.0, Verdict::Fail);
        let skipped = count(&self.0, Verdict::Skip);
        writeln!(out, "{passed} passed, {failed} failed, {skipped} skipped")
    }

    pub fn write_junit(&self, out: &mut impl Write) -> io::Result<()> {
        let mut xml = Writer::new_with_indent(&mut *out, ' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        write_suite(&mut xml, "testsuites", "nodeplug check", &self.0, |xml| {
            self.sections().try_for_each(|(title, items)| {
                let cases = |xml: &mut _| items.iter().try_for_each(|item| write_case(xml, &title, item));
                write_suite(xml, "testsuite", &title, items, cases)
            })
        })?;
        writeln!(out)
    }

    fn sections(&self) -> impl Iterator<Item = (String, &[Item])> {
        self.0.chunk_by(|a, b| a.plugin == b.plugin).map(|items| {
            let title = match &items[0].plugin {
                None => "The command".to_owned(),
                Some(Plugin { name, plugin_type, socket }) if name.is_empty() || plugin_type.is_empty() => {
                    format!("The socket {socket}")
                }
                Some(Plugin { name, plugin_type, .. }) => format!("{plugin_type} {name}"),
            };
            (printable(&title), items)
        })
    }
}

fn count(items: &[Item], verdict: Verdict) -> usize {
    items.iter().filter(|item| item.verdict == verdict).count()
}

fn write_suite<W: Write>(
    xml: &mut Writer<W>,
    tag: &str,
    name: &str,
    items: &[Item],
    content: impl FnOnce(&mut Writer<W>) -> io::Result<()>,
) -> io::Result<()> {
    let tests = items.len().to_string();
    let failures = count(items, Verdict::Fail).to_string();
    let skipped = count(items, Verdict::Skip).to_string();
    let attributes = [("name", name), ("tests", &tests), ("failures", &failures), ("skipped", &skipped)];
    xml.create_element(tag).with_attributes(attributes).write_inner_content(content).map(drop)
}

fn write_case<W: Write>(xml: &mut Writer<W>, suite: &str, item: &Item) -> io::Result<()> {
    let case = xml.create_element("testcase").with_attributes([("classname", suite), ("name", item.name)]);
    let reason = printable(&item.reason);
    let content = |xml: &mut Writer<W>| {
        let (element, text) = match item.verdict {
            Verdict::Pass => (xml.create_element("system-out"), reason.clone()),
            Verdict::Skip => {
                (xml.create_element("skipped").with_attribute(("message", &*reason)), reason.clone())
            }
            Verdict::Fail => (
                xml.create_element("failure").with_attribute(("message", &*reason)),
                format!("{reason}\nfix: {}", item.fix.unwrap_or_default()),
            ),
        };
        element.write_text_content(BytesText::new(&text)).map(drop)
    };
    case.write_inner_content(content).map(drop)
}
