//! What is known while one file is read.

use std::borrow::Cow;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::settings::{ACTIVATIONS, Setting, Settings, option_of};
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::request::JobRequest;

pub struct Reader<'a> {
    /// What to call the file.
    label: &'a str,
    line_starts: Vec<usize>,
    pub faults: &'a mut Faults,
}

impl<'a> Reader<'a> {
    pub fn new(source: &str, label: &'a str, faults: &'a mut Faults) -> Reader<'a> {
        Reader { label, line_starts: source.match_indices('\n').map(|(at, _)| at + 1).collect(), faults }
    }

    pub fn parse<'s>(&self, source: &'s str) -> Result<DeTable<'s>> {
        DeTable::parse(source).map(Spanned::into_inner).map_err(|error| {
            let origin = self.origin(self.line(error.span().unwrap_or_default().start));
            Failure::usage(format!("{origin}: {}", error.message()))
        })
    }

    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset) + 1
    }

    pub fn origin(&self, line: usize) -> String {
        format!("{}, line {line}", self.label)
    }

    pub fn fault(&mut self, line: usize, why: impl Into<String>) {
        self.faults.add(Some(&self.origin(line)), Failure::usage(why));
    }

    /// Adds one key, over any default for it. A wrong one is noted and left out.
    pub fn add(&mut self, settings: &mut Settings, key: &Spanned<Cow<str>>, value: &DeValue) {
        let (line, key) = (self.line(key.span().start), key.get_ref().as_ref());
        let option = option_of(key);
        let mut setting = match Setting::read(line, key, value) {
            Ok(setting) => setting,
            Err(why) => return self.fault(line, why),
        };
        if let Err(why) = setting.apply(&option, &mut JobRequest::default()) {
            return self.fault(line, format!("{key}: {why}"));
        }
        if ACTIVATIONS.contains(&option.as_str()) {
            // A job's own activation replaces that of the defaults, whose line is 0.
            settings.retain(|other, setting| !ACTIVATIONS.contains(&other.as_str()) || setting.line != 0);
        }
        if let Some(defaults) = settings.remove(&option).filter(|_| option == "env" && !setting.is_off()) {
            setting.values = [defaults.values, setting.values].concat();
        }
        settings.insert(option, setting);
    }
}
