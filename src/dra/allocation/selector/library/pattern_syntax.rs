//! Translates a regular expression from Go's syntax, which Kubernetes has, to Rust's.
//!
//! The two mostly agree. In Go `\d`, `\s`, `\w` and `\b` know only ASCII, `\Q…\E` quotes, classes do not nest or
//! combine, and punctuation that can be no operator stands for itself.

use regex_syntax::escape;

#[derive(Default)]
pub struct Translation {
    pub text: String,
    /// How many of its classes can have many more characters than ASCII has.
    pub wide_classes: usize,
    /// The letters of all groups such as `(?i)`.
    pub flags: String,
}

/// What is not valid is passed on as it is, for the parser to refuse.
pub fn translate(pattern: &str) -> Translation {
    let mut translation = Translation::default();
    let mut rest = pattern;
    while let Some((first, after)) = split_first(rest) {
        rest = match first {
            '\\' => translation.push_escape(after),
            '[' => translation.push_class(after),
            '(' => translation.push_group(after),
            '{' if !is_repetition(after) => translation.push(r"\{", after),
            _ => translation.push(&first.to_string(), after),
        };
    }
    translation
}

/// Each method takes the text after the character that begins its part, and returns the text after that part.
impl Translation {
    fn push<'t>(&mut self, translated: &str, rest: &'t str) -> &'t str {
        self.text.push_str(translated);
        rest
    }

    fn push_group<'t>(&mut self, text: &'t str) -> &'t str {
        let flags = text.strip_prefix('?').unwrap_or_default().chars();
        self.flags.extend(flags.take_while(|c| c.is_ascii_alphabetic() || *c == '-'));
        self.push("(", text)
    }

    fn push_escape<'t>(&mut self, text: &'t str) -> &'t str {
        let Some((letter, rest)) = split_first(text) else { return self.push(r"\", text) };
        self.wide_classes += usize::from("pP".contains(letter));
        match letter {
            'd' => self.push("[0-9]", rest),
            'D' => self.push("[^0-9]", rest),
            's' => self.push(r"[\t\n\f\r ]", rest),
            'S' => self.push(r"[^\t\n\f\r ]", rest),
            'w' => self.push("[0-9A-Za-z_]", rest),
            'W' => self.push("[^0-9A-Za-z_]", rest),
            'b' | 'B' => self.push(&format!(r"(?-u:\{letter})"), rest),
            '<' | '>' => self.push(&letter.to_string(), rest),
            'Q' => {
                let (quoted, rest) = rest.split_once(r"\E").unwrap_or((rest, ""));
                self.push(&escape(quoted), rest)
            }
            'p' | 'P' | 'x' => {
                let (operand, rest) = split_operand(rest, if letter == 'x' { 2 } else { 1 });
                self.push(&format!(r"\{letter}{operand}"), rest)
            }
            _ => self.push(&format!(r"\{letter}"), rest),
        }
    }

    fn push_class<'t>(&mut self, text: &'t str) -> &'t str {
        let mut rest = match text.strip_prefix('^') {
            Some(rest) => self.push("[^", rest),
            None => self.push("[", text),
        };
        let mut is_first = true;
        while !rest.is_empty() && (is_first || !rest.starts_with(']')) {
            is_first = false;
            let can_begin_range = !is_named_class(rest);
            rest = self.push_member(rest);
            if let Some(end) = rest.strip_prefix('-').filter(|end| can_begin_range && !end.starts_with(']')) {
                self.text.push('-');
                rest = self.push_member(end);
            }
        }
        self.wide_classes += usize::from(may_be_wide(&text[..text.len() - rest.len()]));
        rest
    }

    /// Takes the text from the member's first character on.
    fn push_member<'t>(&mut self, text: &'t str) -> &'t str {
        if let Some((name, rest)) = split_ascii_class(text) {
            return self.push(&format!("[:{name}:]"), rest);
        }
        match split_first(text) {
            Some(('\\', rest)) => self.push_escape(rest),
            Some((character, rest)) => self.push(&escape(&character.to_string()), rest),
            None => text,
        }
    }
}

fn split_first(text: &str) -> Option<(char, &str)> {
    let mut characters = text.chars();
    Some((characters.next()?, characters.as_str()))
}

/// Splits off what belongs to a `\p` or a `\x`: a word in braces, or else `bytes` letters or digits.
fn split_operand(text: &str, bytes: usize) -> (&str, &str) {
    let word_bytes =
        |text: &str| text.bytes().take_while(|it| it.is_ascii_alphanumeric() || *it == b'_').count();
    let length = match text.strip_prefix('{') {
        Some(inner) if inner[word_bytes(inner)..].starts_with('}') => word_bytes(inner) + 2,
        _ => word_bytes(text).min(bytes),
    };
    text.split_at(length)
}

/// Whether the text after a `{` begins like `2}`, `2,}` or `2,3}`.
fn is_repetition(text: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let rest = text.trim_start_matches(is_digit);
    let rest = rest.strip_prefix(',').unwrap_or(rest).trim_start_matches(is_digit);
    text.starts_with(is_digit) && rest.starts_with('}')
}

fn may_be_wide(members: &str) -> bool {
    let wide_members = [r"\D", r"\S", r"\W", r"\p", r"\P", r"\x{", r"\u", r"\U", "[:^"];
    (members.contains('-') && !members.is_ascii()) || wide_members.iter().any(|it| members.contains(it))
}

fn is_named_class(text: &str) -> bool {
    let is_escape = text.strip_prefix('\\').is_some_and(|rest| rest.starts_with(|c| "dDsSwWpP".contains(c)));
    is_escape || split_ascii_class(text).is_some()
}

/// Splits a text that begins like `[:alpha:]` into that name and the rest.
fn split_ascii_class(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix("[:")?;
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_ascii_lowercase() && c != '^')?);
    Some((name, rest.strip_prefix(":]")?))
}
