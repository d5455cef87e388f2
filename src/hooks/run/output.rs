//! Turns a run's output into log records. No I/O is done here.

use log::Level;
use serde_json::{Map, Value};

use super::Stream;

const MAX_TEXT_BYTES: usize = 10_000;
/// The limit on one line, and on all the lines of one JSON object.
const MAX_GATHERED_BYTES: usize = 64 << 10;
const MAX_GATHERED_LINES: usize = 1000;
/// The limit on one run's lines. journald drops all of a service's messages once it has had 10,000 in 30 s.
const MAX_LINES: u64 = 5000;
const MAX_BYTES: usize = 1 << 20;

type Fields = Map<String, Value>;

#[derive(Default)]
struct Buffer {
    line: Vec<u8>,
    /// Lines that may yet become a JSON object.
    gathered: Vec<String>,
}

pub struct LogProxy<Write: FnMut(Level, &str, &Fields)> {
    /// The fields that every record gets.
    fields: Fields,
    json_key: String,
    write: Write,
    buffers: [Buffer; 2],
    lines: u64,
    bytes: usize,
    dropped: u64,
    /// For each stream, the last line that came past the limits. It is logged at the end, since it often says why the
    /// hook failed.
    last_lines: [Option<Vec<u8>>; 2],
}

impl<Write: FnMut(Level, &str, &Fields)> LogProxy<Write> {
    pub fn new(fields: Fields, json_key: String, write: Write) -> Self {
        Self {
            fields,
            json_key,
            write,
            buffers: Default::default(),
            lines: 0,
            bytes: 0,
            dropped: 0,
            last_lines: [None, None],
        }
    }

    pub fn take(&mut self, stream: Stream, chunk: &[u8]) {
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            let line = &mut self.buffers[stream as usize].line;
            line.extend(piece.iter().take(MAX_GATHERED_BYTES - line.len()));
            if piece.ends_with(b"\n") {
                self.end_line(stream);
            }
        }
    }

    /// Returns how many lines were dropped.
    pub fn finish(mut self) -> u64 {
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.end_line(stream);
            self.write_gathered(stream);
            if let Some(line) = self.last_lines[stream as usize].take() {
                self.write_record(
                    stream,
                    Level::Info,
                    &String::from_utf8_lossy(line.trim_ascii()),
                    Fields::new(),
                );
            }
        }
        self.dropped
    }

    fn end_line(&mut self, stream: Stream) {
        let line = std::mem::take(&mut self.buffers[stream as usize].line);
        if line.trim_ascii().is_empty() {
            return;
        }
        if self.lines == MAX_LINES || self.bytes >= MAX_BYTES {
            if self.last_lines[stream as usize].replace(line).is_some() {
                self.dropped += 1;
            }
            return;
        }
        self.lines += 1;
        self.bytes += line.len();
        self.gather(stream, String::from_utf8_lossy(line.trim_ascii()).into_owned());
    }

    fn gather(&mut self, stream: Stream, line: String) {
        let gathered = &mut self.buffers[stream as usize].gathered;
        if gathered.is_empty() && !line.starts_with('{') {
            return self.write_record(stream, Level::Info, &line, Fields::new());
        }
        gathered.push(line);
        let text = gathered.join("\n") + "\n";
        match serde_json::from_str(&text) {
            Ok(object) => {
                gathered.clear();
                self.write_object(stream, object);
            }
            Err(error)
                if error.is_eof()
                    && text.len() < MAX_GATHERED_BYTES
                    && gathered.len() < MAX_GATHERED_LINES => {}
            Err(_) => {
                // The line that has made the gathered text invalid may itself begin another object.
                let last = if gathered.len() > 1 { gathered.pop() } else { None };
                self.write_gathered(stream);
                if let Some(line) = last {
                    self.gather(stream, line);
                }
            }
        }
    }

    fn write_gathered(&mut self, stream: Stream) {
        for line in std::mem::take(&mut self.buffers[stream as usize].gathered) {
            self.write_record(stream, Level::Info, &line, Fields::new());
        }
    }

    fn write_object(&mut self, stream: Stream, mut object: Fields) {
        let mut text = |key| {
            let text = object.get(key)?.as_str()?.to_owned();
            object.shift_remove(key);
            Some(text)
        };
        let level = match text("level").unwrap_or_default().to_lowercase().as_str() {
            "fatal" | "panic" | "critical" => Level::Error,
            "warning" => Level::Warn,
            name => name.parse().unwrap_or(Level::Info),
        };
        let message = text("msg").unwrap_or_else(|| "hook result".to_owned());
        object.shift_remove("time");
        let rest = Value::Object(object.clone()).to_string();
        let mut fields = Fields::from_iter([(self.json_key.clone(), true.into())]);
        if rest.len() > MAX_TEXT_BYTES {
            fields.insert("hook_truncated".to_owned(), cut(&rest).into());
        } else {
            fields.extend(object.into_iter().map(|(key, value)| (format!("hook_{key}"), value)));
        }
        self.write_record(stream, level, &message, fields);
    }

    fn write_record(&mut self, stream: Stream, level: Level, message: &str, own: Fields) {
        let mut fields = self.fields.clone();
        fields.insert("output".to_owned(), if stream == Stream::Stdout { "stdout" } else { "stderr" }.into());
        fields.extend(own);
        (self.write)(level, &cut(message), &fields);
    }
}

fn cut(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
    format!("{kept}{}", if kept.len() < text.len() { ":truncated" } else { "" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled_values;

    /// The records, and the lines dropped. They must not depend on how the output is cut into reads.
    fn proxied(output: &str) -> (Vec<String>, u64) {
        let [whole, by_byte] = [output.len(), 1].map(|size| {
            let mut records = Vec::new();
            let mut proxy = LogProxy::new(Fields::new(), "json".into(), |level, message, fields| {
                let own = fields.iter().skip(1).map(|(key, value)| format!(" {key}={value}"));
                records.push(format!("{level} {message}{}", own.collect::<String>()));
            });
            output.as_bytes().chunks(size).for_each(|chunk| proxy.take(Stream::Stdout, chunk));
            let dropped = proxy.finish();
            (records, dropped)
        });
        assert!(whole == by_byte);
        whole
    }

    #[test]
    fn text_and_json_become_records_and_nothing_is_lost() {
        let cases: &[(&str, &[&str])] = &[
            ("  é \r\n\n \nlast", &["INFO é", "INFO last"]),
            (r#"{"level":"WARNING","msg":"hot","time":1,"gpu":[1]}"#, &["WARN hot json=true hook_gpu=[1]"]),
            (
                "{\n \"msg\": 5,\n \"level\": \"debug\"\n}\nnext",
                &["DEBUG hook result json=true hook_msg=5", "INFO next"],
            ),
            ("{ not json\nplain", &["INFO { not json", "INFO plain"]),
            ("{\"a\": 1,\n{\"msg\":\"b\"}\n", &["INFO {\"a\": 1,", "INFO b json=true"]),
            ("{\"a\": [\n1,\n", &["INFO {\"a\": [", "INFO 1,"]),
            ("[1]\n{} {}", &["INFO [1]", "INFO {} {}"]),
        ];
        for (output, records) in cases {
            assert_eq!(proxied(output).0, *records, "{output}");
        }
    }

    #[test]
    fn what_is_too_long_is_cut_and_too_many_lines_are_counted() {
        let long = "é".repeat(100_000);
        assert_eq!(
            proxied(&format!("a{long}\nb")).0,
            [format!("INFO a{}:truncated", &long[..9998]), "INFO b".into()]
        );
        let (records, _) = proxied(&format!("{{\"a\":\"{}\"}}", &long[..20_000]));
        assert!(records[0].contains(" hook_truncated=\"{") && records[0].ends_with(":truncated\""));
        let (records, dropped) = proxied(&"line\n".repeat(5007));
        assert_eq!((records.len(), dropped), (5001, 6));
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn every_word_is_logged_once(lines in prop::collection::vec(r#"[{}\[\]",: \r]{0,3}(\{"msg":"w"\}|"w"|w|)[{}\]," é]{0,2}"#, 1..9)) {
            let output = lines.join("\n") + "\n";
            let (records, dropped) = proxied(&output);
            prop_assert_eq!((records.concat().matches('w').count(), dropped), (output.matches('w').count(), 0));
        }

        #[test]
        fn an_object_is_one_record_however_it_is_laid_out(object in mangled_values("{msg: a, level: warn, b: [1, {c: d}]}")) {
            prop_assume!(object.is_object());
            prop_assert_eq!(proxied(&format!("{object:#}")), proxied(&object.to_string()));
        }
    }
}
