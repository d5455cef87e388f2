//! Parses an expression, and walks its tree.

use cel::IdedExpr;
use cel::common::ast::{EntryExpr, Expr, LiteralValue};

use super::ENVIRONMENT;
use crate::base::error::Invalid;
use crate::base::text::clipped;

/// The API server's limit on the length of an expression.
pub const MAX_BYTES: usize = 10 * 1024;
/// Parsing recurses, and has to fit the stack of an ordinary thread.
pub const MAX_DEPTH: u16 = 32;
/// So do checking and evaluation. Macros and runs of operators make the tree deeper than the parser counts.
const MAX_TREE_DEPTH: usize = 128;

/// The text of an error completes a sentence that begins with "the selector".
pub fn parse(expression: &str) -> Result<IdedExpr, Invalid> {
    if expression.len() > MAX_BYTES {
        return Err(Invalid(format!("is longer than {MAX_BYTES} bytes; shorten it")));
    }
    let too_deep = |limit: usize| Invalid(format!("is more than {limit} levels deep; split it into several"));
    let mut tree =
        ENVIRONMENT.parser().max_recursion_depth(MAX_DEPTH).parse(expression).map_err(|failure| {
            if failure.errors.iter().any(|error| error.msg.contains("Recursion limit")) {
                return too_deep(MAX_DEPTH.into());
            }
            let first = failure.errors.first();
            let detail = first.map(|it| format!(" at {}:{}: {}", it.pos.0, it.pos.1, clipped(&it.msg)));
            Invalid(format!("does not compile{}; correct it", detail.unwrap_or_default()))
        })?;
    if is_deeper(&mut tree, MAX_TREE_DEPTH) {
        return Err(too_deep(MAX_TREE_DEPTH));
    }
    Ok(tree)
}

fn is_deeper(node: &mut IdedExpr, levels: usize) -> bool {
    levels == 0 || children(node).into_iter().any(|child| is_deeper(child, levels - 1))
}

/// The receiver of a call comes before its arguments, and the key of a map's entry before its value.
pub fn children(node: &mut IdedExpr) -> Vec<&mut IdedExpr> {
    match &mut node.expr {
        Expr::Call(call) => call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Expr::Select(select) => vec![&mut select.operand],
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Map(map) => map.entries.iter_mut().flat_map(|entry| parts(&mut entry.expr)).collect(),
        Expr::Struct(object) => object.entries.iter_mut().flat_map(|entry| parts(&mut entry.expr)).collect(),
        Expr::Comprehension(it) => {
            vec![&mut it.iter_range, &mut it.accu_init, &mut it.loop_cond, &mut it.loop_step, &mut it.result]
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Vec::new(),
    }
}

fn parts(entry: &mut EntryExpr) -> Vec<&mut IdedExpr> {
    match entry {
        EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
        EntryExpr::StructField(field) => vec![&mut field.value],
    }
}

pub fn string_literal(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

/// Returns the name that the node spells, such as `net.IP`, if it is only names with dots between them.
pub fn dotted_name(node: &IdedExpr) -> Option<String> {
    match &node.expr {
        Expr::Ident(name) => Some(name.clone()),
        Expr::Select(select) if !select.test => {
            Some(format!("{}.{}", dotted_name(&select.operand)?, select.field))
        }
        _ => None,
    }
}
