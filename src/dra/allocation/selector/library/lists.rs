//! The methods that Kubernetes adds to lists.

use std::cmp::Ordering;

use cel::common::functions::Function;
use cel::common::types::{CelBool, CelInt, DYN_TYPE, Kind, LIST_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use super::{Arguments, Outcome, elements};

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    let without_arguments: [(_, Function); 4] =
        [("isSorted", is_sorted), ("sum", sum), ("min", min), ("max", max)];
    for (name, function) in without_arguments {
        env.add_member_overload(name, name, LIST_TYPE, vec![], function)?;
    }
    env.add_member_overload("indexOf", "list.indexOf", LIST_TYPE, vec![DYN_TYPE], index_of)?;
    env.add_member_overload("lastIndexOf", "list.lastIndexOf", LIST_TYPE, vec![DYN_TYPE], last_index_of)?;
    env.add_member_overload("includes", "includes", DYN_TYPE, vec![DYN_TYPE], includes)
}

fn compare(function: &str, one: &dyn Val, other: &dyn Val) -> Result<Ordering, ExecutionError> {
    let unordered = || ExecutionError::function_error(function, "the elements have no order");
    one.as_comparer().ok_or_else(unordered)?.compare(other)
}

fn is_sorted<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let list = arguments[0].as_ref();
    for (one, next) in elements(list).zip(elements(list).skip(1)) {
        if compare("isSorted", one, next)?.is_gt() {
            return Ok(CowVal::owned(CelBool::from(false)));
        }
    }
    Ok(CowVal::owned(CelBool::from(true)))
}

fn sum<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let mut rest = elements(arguments[0].as_ref());
    let Some(first) = rest.next() else { return Ok(CowVal::owned(CelInt::from(0))) };
    let no_numbers = || ExecutionError::function_error("sum", "the elements are no numbers or durations");
    // Strings and lists can be added too, but only numbers and durations can also be subtracted.
    first.as_subtractor().ok_or_else(no_numbers)?;
    let mut total = first.clone_as_boxed();
    for element in rest {
        let next = total.as_adder().ok_or_else(no_numbers)?.add(element)?.into_owned();
        total = next;
    }
    Ok(CowVal::Owned(total))
}

fn min<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    extreme("min", arguments[0].as_ref(), Ordering::Less).map(CowVal::Owned)
}

fn max<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    extreme("max", arguments[0].as_ref(), Ordering::Greater).map(CowVal::Owned)
}

fn extreme<'v>(
    function: &str,
    list: &(dyn Val + 'v),
    wanted: Ordering,
) -> Result<Box<dyn Val + 'v>, ExecutionError> {
    let mut rest = elements(list);
    let mut best =
        rest.next().ok_or_else(|| ExecutionError::function_error(function, "the list is empty"))?;
    for element in rest {
        if compare(function, element, best)? == wanted {
            best = element;
        }
    }
    Ok(best.clone_as_boxed())
}

/// Returns the positions in the list at which the argument stands.
fn positions(arguments: &Arguments) -> Vec<i64> {
    let numbered = elements(arguments[0].as_ref()).zip(0..);
    numbered.filter(|(element, _)| element.equals(arguments[1].as_ref())).map(|(_, index)| index).collect()
}

fn index_of<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(CelInt::from(*positions(&arguments).first().unwrap_or(&-1))))
}

fn last_index_of<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(CelInt::from(*positions(&arguments).last().unwrap_or(&-1))))
}

/// A value that is no list counts as a list of one, so that a selector works on both forms of an attribute.
fn includes<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let is_included = match arguments[0].get_type().kind() {
        Kind::List => !positions(&arguments).is_empty(),
        _ => arguments[0] == arguments[1],
    };
    Ok(CowVal::owned(CelBool::from(is_included)))
}
