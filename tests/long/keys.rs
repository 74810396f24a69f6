//! What to expect of one writer's keys: what the store has acknowledged, and so must give back.

use std::collections::BTreeMap;
use std::fs;

use fastrand::Rng;

use crate::client::Client;

const KEYS: u32 = 24;
/// In the index, in a small blob, in a file, and in several chunks.
const SIZES: [usize; 4] = [20, 2_000, 20_000, 300_000];

pub struct Keys {
    writer: String,
    values: BTreeMap<String, Vec<u8>>,
}

impl Keys {
    pub fn new(writer: &str) -> Self {
        Self {
            writer: writer.into(),
            values: BTreeMap::new(),
        }
    }

    /// Reads a key, and then writes or removes it.
    pub fn change_one(&mut self, client: &Client, random: &mut Rng) {
        let key = format!("{}/{}", self.writer, random.u32(..KEYS));
        self.audit_one(client, &key);
        if random.u8(..5) == 0 && self.values.remove(&key).is_some() {
            client.run(&format!("kvs rm {key}")).ok();
            return;
        }
        let mut value = vec![0; SIZES[random.usize(..SIZES.len())]];
        random.fill(&mut value);
        let file = format!("{}.value", self.writer);
        fs::write(client.path(&file), &value).unwrap();
        // A change that took effect twice would find its own key there, and fail.
        let condition = match self.values.contains_key(&key) {
            true => "",
            false => "--if-absent",
        };
        client
            .run(&format!("kvs put {condition} {key} --file {file}"))
            .ok();
        self.values.insert(key, value);
    }

    pub fn audit(&self, client: &Client) {
        let listed = client.run(&format!("kvs ls {}/", self.writer)).ok();
        assert_eq!(
            Vec::from_iter(listed.lines()),
            Vec::from_iter(self.values.keys())
        );
        self.values
            .keys()
            .for_each(|key| self.audit_one(client, key));
    }

    fn audit_one(&self, client: &Client, key: &str) {
        let read = client.run(&format!("kvs get {key}"));
        match self.values.get(key) {
            Some(value) => assert!(read.exits(0).stdout == *value, "{key} has another value"),
            None => drop(read.exits(3)),
        }
    }
}
