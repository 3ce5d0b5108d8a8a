//! Finds the names that the preprocessed header declares.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Names {
    /// With their fields, of which an opaque one has none.
    pub structs: BTreeMap<String, Vec<String>>,
    pub aliases: BTreeSet<String>,
    pub constants: BTreeSet<String>,
    /// With their numbers of parameters.
    pub functions: BTreeMap<String, usize>,
}

impl Names {
    pub fn parse(source: &str) -> Self {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let source: String = source.lines().filter(|line| !line.starts_with('#')).collect();
        let mut names = Self::default();
        let mut others = BTreeSet::new();
        for (start, _) in source.match_indices("FP8RT_").chain(source.match_indices("fp8rt_")) {
            let (name, after) =
                source[start..].split_at(source[start..].find(|c| !is_word(c)).unwrap());
            let until = |end| after.split_once(end).unwrap().0;
            if name.starts_with("FP8RT_") {
                names.constants.insert(name.into());
            } else if after.starts_with('(') {
                let arity =
                    if after.starts_with("(void)") { 0 } else { until(')').split(',').count() };
                names.functions.insert(name.into(), arity);
            } else if source[..start].ends_with("struct ") {
                let body = if after.starts_with(" {") { until('}') } else { "" };
                let fields = body.split(';').filter_map(|field| {
                    field.split('[').next()?.rsplit(|c| !is_word(c)).find(|word| !word.is_empty())
                });
                names.structs.insert(name.into(), fields.map(String::from).collect());
            } else {
                others.insert(name.to_owned());
            }
        }
        others.retain(|name| !names.structs.contains_key(name));
        Self { aliases: others, ..names }
    }
}
