//! The client's end of `PMI_FD`, for a program that any PMI launcher has started.

use std::io::{self, BufRead, BufReader, Read, Write};

use bstr::ByteSlice;

use crate::wire::{Command, MAX_COMMAND_BYTES, Version};

/// A blocking PMI-1 client. Each rank calls [`Self::put`] and then [`Self::barrier`], after which it can
/// [`Self::get`] what the other ranks have put. It ends with [`Self::finalize`].
pub struct Client<S> {
    stream: BufReader<S>,
    kvs_name: Vec<u8>,
}

impl<S: Read + Write> Client<S> {
    /// Initializes PMI-1 on `stream`, and asks the launcher for the name of the job's key-value space.
    pub fn new(stream: S) -> io::Result<Self> {
        let (stream, kvs_name) = (BufReader::new(stream), Vec::new());
        let mut client = Self { stream, kvs_name };
        let init = Command::named("init").with("pmi_version", "1");
        client.request(init.with("pmi_subversion", "1"))?;
        let answer = client.request(Command::named("get_my_kvsname"))?;
        client.kvs_name = field(&answer, "kvsname")?.into();
        Ok(client)
    }

    /// Stores a value, which all ranks can read after the next barrier. The value must contain no white
    /// space.
    pub fn put(&mut self, key: &str, value: &str) -> io::Result<()> {
        self.request(self.key_command("put", key).with("value", value))
            .map(drop)
    }

    /// Waits for all ranks.
    pub fn barrier(&mut self) -> io::Result<()> {
        self.request(Command::named("barrier_in")).map(drop)
    }

    /// Reads what some rank has put.
    pub fn get(&mut self, key: &str) -> io::Result<String> {
        let answer = self.request(self.key_command("get", key))?;
        // The parser takes the rest of the line as the text of a `msg` or `value` field. But Hydra, MPICH's
        // launcher, sends `msg`, then `value`, and then more fields. So look for the value inside `msg`, and
        // cut it at the first space.
        let after_message = || Some(answer.get("msg")?.split_once_str(" value=")?.1);
        let rest = after_message().map_or_else(|| field(&answer, "value"), Ok)?;
        let value = rest.split_str(" ").next().unwrap_or_default();
        Ok(value.to_str_lossy().into_owned())
    }

    /// Tells the launcher that this rank is done with PMI, so that its exit does not end the other ranks.
    pub fn finalize(mut self) -> io::Result<()> {
        self.request(Command::named("finalize")).map(drop)
    }

    fn key_command(&self, command: &str, key: &str) -> Command {
        Command::named(command)
            .with("kvsname", &self.kvs_name)
            .with("key", key)
    }

    fn request(&mut self, command: Command) -> io::Result<Command> {
        let mut line = Vec::new();
        Version::One.encode(&command, &mut line);
        self.stream.get_mut().write_all(&line)?;
        line.clear();
        (self.stream.by_ref().take(MAX_COMMAND_BYTES as u64)).read_until(b'\n', &mut line)?;
        let parsed = Version::One.parse(&mut &line[..]);
        let answer = parsed.map_err(io::Error::other)?;
        let answer = answer.ok_or_else(|| io::Error::other("the launcher has hung up"))?;
        match answer.number("rc") {
            None | Some(0) => Ok(answer),
            Some(_) => {
                let asked = String::from_utf8_lossy(field(&command, "cmd")?);
                let message = format!("the launcher refuses the command {asked}");
                Err(io::Error::other(message))
            }
        }
    }
}

fn field<'a>(command: &'a Command, name: &str) -> io::Result<&'a [u8]> {
    let missing = || io::Error::other(format!("the launcher's answer has no {name}"));
    command.get(name).ok_or_else(missing)
}
