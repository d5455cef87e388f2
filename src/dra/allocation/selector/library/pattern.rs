//! Regular expressions, and the methods `matches`, `find` and `findAll`.
//!
//! The methods take a compiled [`Pattern`] where a selector has a string. `cost` puts the one in place of the other.

use std::sync::Arc;

use cel::common::types::{CelBool, CelInt, CelList, CelString};
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{Compiler, Config, NFA, WhichCaptures};
use regex_syntax::ParserBuilder;

use super::pattern_syntax::translate;
use super::{string, string_list};
use crate::base::text::clipped;

const MAX_BYTES: usize = 10 * 1024;
const MAX_COMPILED_BYTES: usize = 512 * 1024;
/// Compiling recurses once for each level.
const MAX_DEPTH: u32 = 100;

/// The time that this engine takes is at most proportional to its states times the length of the text.
#[derive(Clone, Debug)]
pub struct Pattern(Arc<PikeVM>);

cel_value!(Pattern, "pattern");

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    add_overload!(env, fn matches: (CelString, Pattern) -> CelBool, id = "matches")?;
    add_member_overload!(env, fn matches: (CelString, Pattern) -> CelBool)?;
    add_member_overload!(env, fn find: (CelString, Pattern) -> CelString)?;
    add_member_overload!(env, fn find_all: (CelString, Pattern) -> CelList)?;
    add_member_overload!(env, fn find_some: (CelString, Pattern, CelInt) -> CelList, name = "findAll")
}

impl Pattern {
    /// `charge` is told the cost of each stage, and can end the work by failing.
    pub fn compile(
        text: &str,
        charge: impl Fn(usize) -> Result<(), ExecutionError>,
    ) -> Result<Self, ExecutionError> {
        let failure = |why: &dyn std::fmt::Display| {
            ExecutionError::function_error(&format!("the regular expression {:?}", clipped(text)), why)
        };
        if text.len() > MAX_BYTES {
            return Err(failure(&format_args!("it is longer than {MAX_BYTES} bytes")));
        }
        let translation = translate(text);
        // Go lacks this flag, with which comments could hide a class from the translation.
        if translation.flags.contains('x') {
            return Err(failure(&"there is no flag x"));
        }
        // To ignore case, the parser visits each character of a class, and a class can have a million.
        let steps_per_class = if translation.flags.contains('i') { 20_000 } else { 100 };
        charge(200 + translation.text.len() + translation.wide_classes * steps_per_class)?;
        let tree = ParserBuilder::new().nest_limit(MAX_DEPTH).build().parse(&translation.text);
        let tree = tree.map_err(|error| match &error {
            regex_syntax::Error::Parse(error) => failure(error.kind()),
            regex_syntax::Error::Translate(error) => failure(error.kind()),
            other => failure(other),
        })?;

        let limits = Config::new().which_captures(WhichCaptures::Implicit);
        let limits = limits.nfa_size_limit(Some(MAX_COMPILED_BYTES));
        let automaton = Compiler::new().configure(limits).build_from_hir(&tree);
        charge(automaton.as_ref().map_or(MAX_COMPILED_BYTES, NFA::memory_usage) / 32)?;
        let engine = automaton.and_then(PikeVM::new_from_nfa).map_err(|error| match error.size_limit() {
            Some(limit) => failure(&format_args!("it compiles to more than {limit} bytes")),
            None => failure(&error),
        })?;
        Ok(Self(Arc::new(engine)))
    }

    pub fn states(&self) -> usize {
        self.0.get_nfa().states().len()
    }

    fn found<'t>(&self, text: &'t str, most: usize) -> Vec<&'t str> {
        let mut cache = self.0.create_cache();
        self.0.find_iter(&mut cache, text).take(most).map(|found| &text[found.range()]).collect()
    }
}

fn matches(text: &CelString, pattern: &Pattern) -> CelBool {
    pattern.0.is_match(&mut pattern.0.create_cache(), text.inner()).into()
}

fn find(text: &CelString, pattern: &Pattern) -> CelString<'static> {
    string(pattern.found(text.inner(), 1).concat())
}

fn find_all(text: &CelString, pattern: &Pattern) -> CelList<'static> {
    string_list(pattern.found(text.inner(), usize::MAX))
}

/// A negative number stands for all.
fn find_some(text: &CelString, pattern: &Pattern, most: &CelInt) -> CelList<'static> {
    string_list(pattern.found(text.inner(), usize::try_from(*most.inner()).unwrap_or(usize::MAX)))
}
