from layerfeed.cli.main import main

raise SystemExit(main())
