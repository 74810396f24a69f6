//! Expressions over the features of nodes, in the syntax of Slurm's `--constraint`.
//!
//! `&` or `,` is "and", `|` is "or", and `!` is "not". As in Slurm they bind from left to right, and
//! parentheses group. In `[a|b]` all nodes of the job have `a`, or all have `b`. `a*2` asks that at least two
//! of the job's nodes have `a`, and says nothing of the others.

use std::str::FromStr;

/// The longest constraint. This bounds the parser's recursion depth and the number of alternatives.
const MAX_BYTES: usize = 1024;
/// The matcher keeps one bit for each count.
const MAX_COUNTS: usize = u16::BITS as usize;

/// A parsed `--constraint` expression, which says what features a job's nodes must have.
///
/// Get one with `str::parse`. Pick one of its [`Self::alternatives`], then test each node with
/// [`Self::admits`].
#[derive(Clone, Debug)]
pub struct Constraint {
    expression: Expression,
    alternatives: usize,
    /// Each expression that has a count, with the count.
    counts: Vec<(Expression, u32)>,
}

#[derive(Clone, Debug)]
enum Expression {
    Has(String),
    Not(Box<Self>),
    And(Box<[Self; 2]>),
    Or(Box<[Self; 2]>),
    /// `[a|b]`: all nodes of the job must match the same one of these alternatives.
    OneOf(Vec<Self>),
    /// Stands for an expression with a count, which no single node has to match.
    Counted,
}

/// Whether a feature may have this name.
pub fn is_feature_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(is_name_char)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.=:+".contains(c)
}

impl Constraint {
    /// The number of alternatives: 2 for `[a|b]`, and 1 without brackets. All nodes of a job must meet the
    /// same alternative.
    pub fn alternatives(&self) -> usize {
        self.alternatives
    }

    /// Whether a node with these features meets the given alternative of the constraint.
    pub fn admits(&self, alternative: usize, features: &[String]) -> bool {
        self.expression.matches(alternative, features)
    }

    /// For each count: how many nodes it asks for, and the test of a node's features.
    pub(crate) fn counts(&self) -> impl Iterator<Item = (usize, impl Fn(&[String]) -> bool)> {
        let counts = self.counts.iter();
        counts.map(|(wanted, count)| {
            (*count as usize, |features: &[String]| {
                wanted.matches(0, features)
            })
        })
    }

    /// The sum of the counts. The job has at least this many nodes.
    pub fn counted_nodes(&self) -> u64 {
        self.counts.iter().map(|&(_, count)| u64::from(count)).sum()
    }
}

impl Expression {
    fn matches(&self, alternative: usize, features: &[String]) -> bool {
        let is_met = |operand: &Self| operand.matches(alternative, features);
        match self {
            Self::Has(feature) => features.contains(feature),
            Self::Not(inner) => !is_met(inner),
            Self::And(both) => both.iter().all(is_met),
            Self::Or(either) => either.iter().any(is_met),
            Self::OneOf(alternatives) => alternatives.get(alternative).is_some_and(is_met),
            Self::Counted => true,
        }
    }

    /// How many counts are reached through "and" alone. Under "or" or "not", a count has no meaning.
    fn required_counts(&self) -> usize {
        match self {
            Self::Counted => 1,
            Self::And(both) => both.iter().map(Self::required_counts).sum(),
            Self::OneOf(alternatives) if alternatives.len() == 1 => {
                alternatives[0].required_counts()
            }
            Self::Has(_) | Self::Not(_) | Self::Or(_) | Self::OneOf(_) => 0,
        }
    }
}

impl FromStr for Constraint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("a constraint has at most {MAX_BYTES} bytes"));
        }
        let mut parser = Parser {
            rest: text,
            alternatives: None,
            counts: Vec::new(),
        };
        let expression = parser
            .chain(true)
            .and_then(|parsed| match parser.rest.trim() {
                "" if parsed.required_counts() == parser.counts.len() => Ok(parsed),
                "" => Err("counts can be joined only with '&'"),
                _ => Err("expected '&', '|' or the end"),
            });
        let expression = expression.map_err(|message| {
            let column = text.len() - parser.rest.len() + 1;
            format!("bad constraint {text:?} at character {column}: {message}")
        })?;
        let alternatives = parser.alternatives.unwrap_or(1);
        Ok(Self {
            expression,
            alternatives,
            counts: parser.counts,
        })
    }
}

/// A recursive-descent parser.
struct Parser<'a> {
    rest: &'a str,
    /// The number of alternatives in the brackets, once a `[` has been read.
    alternatives: Option<usize>,
    counts: Vec<(Expression, u32)>,
}

type Parsed = Result<Expression, &'static str>;

impl Parser<'_> {
    /// Consumes the next character after any white space if it is in `any_of`, and returns whether it was.
    fn eat(&mut self, any_of: &[char]) -> bool {
        let rest = self.rest.trim_start().strip_prefix(any_of);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    /// Parses terms that are joined by operators. Directly inside brackets `takes_or` is false, because there
    /// `|` separates the alternatives.
    fn chain(&mut self, takes_or: bool) -> Parsed {
        let mut left = self.term()?;
        loop {
            let join = if self.eat(&['&', ',']) {
                Expression::And
            } else if takes_or && self.eat(&['|']) {
                Expression::Or
            } else {
                return Ok(left);
            };
            left = join(Box::new([left, self.term()?]));
        }
    }

    /// Parses an operand, and its count if it has one.
    fn term(&mut self) -> Parsed {
        let had_brackets = self.alternatives.is_some();
        let operand = self.operand()?;
        if !self.eat(&['*']) {
            return Ok(operand);
        } else if self.alternatives.is_some() != had_brackets {
            return Err("a count goes inside the brackets");
        }
        let digits = self.rest.trim_start();
        self.rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
        let count = digits[..digits.len() - self.rest.len()].parse().ok();
        let count = count
            .filter(|&count| count > 0)
            .ok_or("expected a number of nodes")?;
        if self.counts.len() == MAX_COUNTS {
            return Err("a constraint has at most 16 counts");
        }
        self.counts.push((operand, count));
        Ok(Expression::Counted)
    }

    fn operand(&mut self) -> Parsed {
        if self.eat(&['!']) {
            return Ok(Expression::Not(Box::new(self.operand()?)));
        }
        if self.eat(&['(']) {
            let inner = self.chain(true)?;
            return self.eat(&[')']).then_some(inner).ok_or("expected ')'");
        }
        if self.eat(&['[']) {
            return self.one_of();
        }
        let rest = self.rest.trim_start();
        self.rest = rest.trim_start_matches(is_name_char);
        match &rest[..rest.len() - self.rest.len()] {
            "" => Err("expected the name of a feature"),
            name => Ok(Expression::Has(name.into())),
        }
    }

    /// Parses what follows a `[`.
    fn one_of(&mut self) -> Parsed {
        if self.alternatives.replace(1).is_some() {
            return Err("only one pair of brackets is allowed");
        }
        let mut alternatives = vec![self.chain(false)?];
        while self.eat(&['|']) {
            alternatives.push(self.chain(false)?);
        }
        self.alternatives = Some(alternatives.len());
        if self.eat(&[']']) {
            Ok(Expression::OneOf(alternatives))
        } else {
            Err("expected ']'")
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// For each alternative of the constraint, which of the nodes `a`, `ab`, `c` and `bc` meet it. Each
    /// letter of a node's name is a feature.
    fn admitted(text: &str) -> Vec<String> {
        let constraint: Constraint = text.parse().unwrap();
        let alternatives = (0..constraint.alternatives()).map(|alternative| {
            let features = |node: &str| Vec::from_iter(node.chars().map(String::from));
            let nodes = ["a", "ab", "c", "bc"].into_iter();
            Vec::from_iter(nodes.filter(|node| constraint.admits(alternative, &features(node))))
                .join(" ")
        });
        alternatives.collect()
    }

    #[test]
    fn operators_bind_from_left_to_right() {
        assert_eq!(admitted("a&b"), ["ab"]);
        assert_eq!(admitted("a, !b"), ["a"]);
        assert_eq!(admitted("a&b|c"), ["ab c bc"]);
        assert_eq!(admitted("c|a&b"), ["ab bc"]);
        assert_eq!(admitted("c|(a&b)"), ["ab c bc"]);
        assert_eq!(admitted("b&[a|c]"), ["ab", "bc"]);
    }

    #[test]
    fn an_error_names_its_position() {
        for (text, expected) in [
            ("a&", "character 3: expected the name"),
            ("(a|b", "expected ')'"),
            ("a b", "expected '&'"),
            ("a*2|b", "joined only with"),
            ("[a]&[b]", "only one pair"),
            (&"(".repeat(5000), "at most 1024 bytes"),
        ] {
            let error = text.parse::<Constraint>().unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    proptest! {
        #[test]
        fn negating_any_constraint_admits_the_other_nodes(text in "[ab&|!()é ]{1,8}") {
            if let Ok(plain) = text.parse::<Constraint>() {
                let negated: Constraint = format!("!({text})").parse().unwrap();
                let features = ["a".to_owned()];
                prop_assert_ne!(plain.admits(0, &features), negated.admits(0, &features));
            }
        }
    }
}
