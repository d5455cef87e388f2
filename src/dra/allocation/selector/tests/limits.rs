//! No expression runs away, overflows the stack or panics.

use proptest::prelude::*;
use proptest::sample::select;

use super::super::tree::{MAX_BYTES, MAX_DEPTH};
use super::super::{MAX_STEPS, Selector, Subject};
use super::evaluated;
use crate::base::testing::{is_readable, seeded};

/// Binds `x` to `start`, then `times` over to `step`, and evaluates `end`.
fn repeated(start: &str, step: &str, times: usize, end: &str) -> String {
    format!(
        "cel.bind(x, {start}, {}{end}{})",
        format!("cel.bind(x, {step}, ").repeat(times),
        ")".repeat(times)
    )
}

#[test]
fn expressions_that_would_run_away_end_with_an_error() {
    let with_long_text = |end| repeated("'aaaaaaaaaaaaaaaa'", "x + x", 11, end);
    let failing_leaves = vec!["device.capacity.a.b.isInteger()"; 200].join(" || ");
    assert_eq!(evaluated(&with_long_text("x.size() == 32768")), Ok(true));
    for expression in [
        "lists.range(999).all(a, lists.range(999).all(b, lists.range(999).all(c, true)))".to_owned(),
        "lists.range(999).all(a, lists.range(999).all(b, true)) || true".to_owned(),
        format!("{}true{}", "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9].all(n, ".repeat(12), ")".repeat(12)),
        format!("lists.range(9999).exists(n, {failing_leaves})"),
        format!("lists.range(9999).map(n, '{}') == []", "a".repeat(9000)),
        "cel.bind(device, lists.range(9999), lists.range(999).all(n, [device][0][0] == 0))".to_owned(),
        "lists.range(9999).distinct() == []".to_owned(),
        "sets.contains(lists.range(9999), lists.range(9999))".to_owned(),
        "lists.range(999).all(n, 'a'.matches(string(n)) || true)".to_owned(),
        "lists.range(9999).map(n, '%.100f').join().format(lists.range(9999).map(n, 1e308)) == ''".to_owned(),
        repeated("'a'", "x + x + x + x", 25, "x == ''"),
        repeated("b'a'", "x + x + x + x", 25, "x == b''"),
        repeated("[1]", "x + x + x + x", 25, "x == []"),
        repeated("1", "[x, x, x, x]", 25, "x == []"),
        repeated("1", "{1: x, 2: x, 3: x}", 25, "x == {}"),
        repeated("1", "[[[[[[[[x]]]]]]]]", 15, "x == []"),
        repeated("'aaaa'", "x.replace('a', x)", 10, "x == ''"),
        repeated("'aaaa'", "'%s%s%s%s'.format([x, x, x, x])", 25, "x == ''"),
        repeated(r"'\\'", "strings.quote(strings.quote(x))", 25, "x == ''"),
        with_long_text("x.replace('', x) == ''"),
        with_long_text("lists.range(9999).map(n, '').join(x) == ''"),
        with_long_text("(x + x).indexOf(x + 'b') == 0"),
        with_long_text("x.matches('a{999}b')"),
        with_long_text("x.findAll('.*b|a') == []"),
        with_long_text("cel.bind(u, url('/' + x), lists.range(999).map(n, u) == [])"),
        with_long_text("cel.bind(v, semver('1.0.0-' + x), lists.range(999).map(n, v) == [])"),
        format!("'a'.matches(r'(?i){}')", r"\p{Any}".repeat(9)),
        format!("'a'.matches(r'(?i){}')", r"[\x00-\x{10FFFF}]".repeat(9)),
        ["'a'.matches('(a{99}){99}')"; 300].join(" || "),
    ] {
        let error = evaluated(&expression).expect_err(&expression);
        assert!(error.0.contains("more than 100000 steps"), "{expression}: {error}");
    }
    for (expression, message) in [
        ("lists.range(9223372036854775807) == []", "exceeds maximum allowed (10000)"),
        ("'a'.matches('((a{999}){999}){999}')", "compiles to more than 524288 bytes"),
        ("'%.999999999f'.format([1.0]) == ''", "exceeds maximum allowed precision"),
        (&with_long_text("'a'.matches(x)"), "is longer than 10240 bytes"),
    ] {
        let error = evaluated(expression).expect_err(expression);
        assert!(error.0.contains(message), "{expression}: {error}");
    }
}

#[test]
fn the_steps_of_evaluations_add_up() {
    let steps_of = |expression, times| {
        let selector = Selector::compile(expression).unwrap();
        let mut steps = 0;
        for _ in 0..times {
            let _ = selector.matches_counting(Subject::AnyOf("a"), &mut steps);
        }
        steps
    };
    let plain = "device.driver == 'a'";
    assert!((1..10).contains(&steps_of(plain, 1)));
    assert_eq!(steps_of(plain, 3), 3 * steps_of(plain, 1));
    assert_eq!(steps_of("lists.range(9999).distinct() == []", 2), 2 * MAX_STEPS);
}

#[test]
fn the_limit_leaves_room_for_loops_over_the_most_attributes_that_a_device_has() {
    let text = "a".repeat(64);
    for test in [
        "names.all(one, names.exists(other, one == other))".to_owned(),
        format!("names.all(name, (name + '{text}').matches('^[a-z0-9]+(-[a-z0-9]+)*$'))"),
        "sets.equivalent(names, names.distinct().sort())".to_owned(),
    ] {
        let expression = format!("cel.bind(names, lists.range(32).map(n, 'attribute' + string(n)), {test})");
        assert_eq!(evaluated(&expression), Ok(true), "{test}");
    }
}

#[test]
fn no_expression_overflows_the_stack_of_an_ordinary_thread() {
    // Long runs of `&&` and `||` make the tree deeper than the parser counts.
    let runs = format!("{}{})", "&&a".repeat(50), "||a".repeat(50));
    let shapes = [
        ("(", "true", ")"),
        ("[", "true", "]"),
        ("{1:", "true", "}"),
        ("!(", "true", ")"),
        ("!", "true", ""),
        ("-", "1", ""),
        ("dyn(", "true", ")"),
        ("", "1", "+1"),
        ("", "true", "==true"),
        ("", "true", "&&true"),
        ("", "device", ".a"),
        ("", "device", "[0]"),
        ("", "'a'", ".trim()"),
        ("false?true:", "true", ""),
        ("[1].all(x,", "true", ")"),
        ("cel.bind(x,1,", "true", ")"),
        ("", "[1]", ".map(x,x)"),
        ("false||true&&[1].exists(x,", "true", ")&&true&&true&&true||false||false||false"),
        ("(", "1", "+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1+1)"),
        ("[1].all(a,", "true", &runs),
        ("(", "", ""),
        ("", "$A", ".?a"),
        ("", "$A.?a", ".or($A.?a)"),
        ("", "$A.?a", ".optMap(x,x)"),
        ("", "[1]", ".sortBy(x,x)"),
        ("[1].transformList(i,x,true,", "1", ")"),
        ("'a'.replace('a',", "'a'", ")"),
        ("cel.bind(x,[[[[[[[[[[x]]]]]]]]]],", "x", ")"),
    ];
    let check = || {
        for (before, core, after) in shapes {
            let most = (MAX_BYTES - 100) / (before.len() + after.len());
            for depth in [8, 15, usize::from(MAX_DEPTH) - 4, MAX_DEPTH.into(), most] {
                let chain = format!("{}{core}{}", before.repeat(depth), after.repeat(depth));
                let _ = evaluated(&format!("cel.bind(x,1,cel.bind(a,true,dyn({chain})))"));
            }
        }
        for depth in [49, 99, 4000] {
            let _ = evaluated(&format!("'a'.matches('{}a{}')", "(".repeat(depth), ")".repeat(depth)));
            let _ = evaluated(&format!("'a'.matches('a{}')", "{1}".repeat(depth.min(3000))));
            let _ = evaluated(&format!("'a'.matches('{}a{}')", "[".repeat(depth), "]".repeat(depth)));
        }
        assert_eq!(evaluated(&format!("{}true", "$A.index == 9 || ".repeat(190))), Ok(true));
        let nested = |depth| evaluated(&format!("{}true{}", "(".repeat(depth), ")".repeat(depth)));
        assert_eq!(nested(MAX_DEPTH.into()), Ok(true));
        assert!(nested(40).unwrap_err().0.contains("levels deep"));
        assert!(evaluated(&" ".repeat(MAX_BYTES + 1)).unwrap_err().0.contains("is longer than"));
    };
    let thread = std::thread::Builder::new().stack_size(2 << 20);
    std::thread::scope(|scope| thread.spawn_scoped(scope, check).unwrap().join().unwrap());
}

/// Values at the edges of their types.
const VALUES: &str = "x x x device $A $C.memory $A.driverVersion $A.numa $A.?type $A.nothing true null 0 1 -1 9999 \
    9223372036854775807 -9223372036854775808 18446744073709551615u 1e308 0.0/0.0 '' 'é' 'a,é' '%s%e' '.*' '-1e-99' \
    '1.0.0' '/é%41?a=%' '::1' '+25:00' b'\\xff' [] [1,2] ['b','a'] [0.0/0.0,1.0] {'a':1} lists.range(999) int \
    quantity('1e99') quantity('-1e99') duration('2562047h') timestamp(-9999999999) url('/a') cidr('::/0') format.uuid()";
/// Each `#` is an operand.
const FORMS: &str = "#+# #-# #*# #/# #%# -# !# #<# #==# #&&# #||# #?#:# #[#] #[?#] #.a #.?a has(#.a) [#,#] [?#] {#:#} \
    {?#:#} cel.bind(x,#,#) #.all(x,#) #.map(x,#) #.filter(x,#) #.sortBy(x,#) #.transformMap(x,y,#) \
    #.transformMapEntry(y,x,#) #.optMap(x,#) #.orValue(#) #.or(#) #.first() #.unwrapOpt() int(#) uint(#) double(#) \
    string(#) bytes(#) type(#) size(#) #.charAt(#) #.substring(#,#) #.indexOf(#) #.lastIndexOf(#,#) #.replace(#,#,#) \
    #.split(#,#) #.join(#) #.format([#,#]) #.matches(#) #.findAll(#,#) #.slice(#,#) #.flatten(#) #.sort() #.sum() \
    #.min() #.isSorted() #.distinct() #.includes(#) lists.range(#) sets.contains(#,#) quantity(#) #.add(#) #.sub(#) \
    #.asInteger() semver(#,true) url(#).getQuery() url(#).getEscapedPath() cidr(#) #.containsIP(#) duration(#) \
    timestamp(#) #.getHours(#) #.validate(#) format.datetime().validate(#)";

fn words(text: &'static str) -> impl Strategy<Value = &'static str> {
    select(text.split_whitespace().collect::<Vec<_>>())
}

fn expressions() -> impl Strategy<Value = String> {
    words(VALUES).prop_map(str::to_owned).prop_recursive(3, 12, 3, |operand| {
        (words(FORMS), prop::array::uniform4(operand)).prop_map(|(form, operands)| {
            // `dyn` hides the types from the check, so that the operands reach the function.
            operands.iter().fold(form.to_owned(), |text, it| text.replacen('#', &format!("dyn({it})"), 1))
        })
    })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_operands_give_a_result_or_a_readable_error(expression in expressions()) {
        let expression = format!("cel.bind(x, 'x', [{expression}].size() == 1)");
        match evaluated(&expression) {
            Ok(result) => prop_assert!(result),
            Err(error) => prop_assert!(is_readable(&error.0), "{}", error),
        }
    }

    #[test]
    fn any_regular_expression_gives_a_result_or_a_readable_error(
        pattern in r"(\\?[-\[\]{}():^*|,&12abdpxQEWé]|\[:alpha:\]|\(\?i\)){0,12}",
    ) {
        if let Err(error) = evaluated(&format!("'a-é1'.findAll(r'{pattern}').size() >= 0")) {
            prop_assert!(is_readable(&error.0), "{}", error);
        }
    }

    #[test]
    fn a_damaged_expression_gives_a_result_or_a_readable_error(
        row in select(super::rows(include_str!("true.txt")).collect::<Vec<_>>()),
        place in any::<prop::sample::Index>(),
        removed in 0..4usize,
        added in r#"[-.,:?!()\[\]{}'"`\\@0-9a-zé]{0,2}"#,
    ) {
        let mut characters: Vec<_> = row.chars().collect();
        let start = place.index(characters.len());
        characters.splice(start..characters.len().min(start + removed), added.chars());
        if let Err(error) = evaluated(&String::from_iter(characters)) {
            prop_assert!(is_readable(&error.0), "{}", error);
        }
    }
}
