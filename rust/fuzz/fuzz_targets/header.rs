//! A shard or an image is refused, or its tensors tile the end of the file.
#![no_main]

use std::collections::HashMap;
use std::io::Write;

use fastreload_core::{Catalog, Error};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The first byte is the size of the data, or says that the rest is the whole file.
    let bytes = match input {
        [0xFF, whole @ ..] => whole.to_vec(),
        [size, json @ ..] => [&json.len().to_le_bytes(), json, &vec![0; *size as usize]].concat(),
        [] => vec![],
    };
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&bytes).unwrap();
    match Catalog::open(&[(file.path().into(), String::new())], &HashMap::new(), &mut || Ok(())) {
        Ok(mut catalog) => {
            catalog.tensors.sort_by_key(|tensor| (tensor.offset, tensor.len));
            let mut end = bytes.len() as u64;
            for tensor in catalog.tensors.iter().rev() {
                assert_eq!(tensor.offset + tensor.len, end);
                end = tensor.offset;
            }
        }
        Err(error) => {
            assert!(!matches!(error, Error::Internal(_)));
            assert!(!error.to_string().contains(char::is_control));
        }
    }
});
