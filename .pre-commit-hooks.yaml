- id: simfront-check
  name: simfront check
  description: Refuse SimAI workloads that would stall, crash or be misread.
  entry: simfront check
  language: python
  files: (^|/)workloads?/.*\.txt(\.gz)?$
